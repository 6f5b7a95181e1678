import json


def test_bench_reports_each_task_and_that_outputs_matched(run, tmp_path):
    (file := tmp_path / "p.csv").write_text("prompt,category\nOne,[b]old\nTwo,qa\nThree,left out")
    arguments = ("bench", "--prompts", file, "--limit", 2, "--max-tokens", 8, "--temperature", 1)
    summary = json.loads(run(*arguments, "--json")[1])
    assert list(summary["tasks"]) == ["[b]old", "qa"]
    assert summary["outputs_matched"]
    assert summary["overall"]["plain"]["tokens_per_step"] == 1
    table = run(*arguments)[1]
    assert "[b]old" in table
    assert "2 of 2" in table


def test_bench_finds_a_long_prompt_before_it_starts(run, tmp_path):
    (file := tmp_path / "p.txt").write_text("fine\n" + "x" * 300)
    status, out, err = run("bench", "--prompts", file)
    assert (status, out) == (2, "")
    assert "line 2: The prompt has" in err
