import base64
import csv
import json
import re
from importlib.metadata import version

import pytest

from foredraft.loading.models import Models
from foredraft.workbench import bench


def test_it_reports_each_task_and_skips_a_long_prompt(run, prompts):
    arguments = ("bench", "--prompts", prompts, "--max-tokens", 8, "--temperature", 1)
    status, out, err = run(*arguments, "--json")
    summary = json.loads(out)
    assert (status, list(summary["tasks"]), summary["outputs_matched"]) == (
        0,
        ["[b]old", "=qa"],
        True,
    )
    assert list(summary["overall"]) == ["plain", "speculative"]
    assert summary["overall"]["plain"]["tokens_per_step"] == 1
    assert summary["skipped"][0]["place"].endswith("line 3")
    assert "line 3: The prompt has" in err
    table = run(*arguments, "--limit", 1)[1]
    assert "[b]old" in table
    assert "1 of 1" in table


def test_configurations_start_from_the_commands_options(run, model, monkeypatch):
    loads, load = [], Models.load_target
    monkeypatch.setattr(Models, "load_target", lambda *given: loads.append(1) or load(*given))
    arguments = ["--draft", model, "--gamma", 3, "--max-tokens", 9, "--limit", 1, "--repeats", 2]
    for flags in ("--gamma=1", "--draft none", "--weights int8"):
        arguments += ["--compare", flags]
    overall = json.loads(run("bench", "--json", *arguments)[1])["overall"]
    assert {name: each["guesses_per_step"] for name, each in overall.items()} == {
        "plain": 0,
        "speculative": 3,
        "gamma 1": 1,
        "draft none": 0,
        "weights int8": 3,
    }
    assert len(loads) == 2
    low, high = overall["gamma 1"]["speedup_interval"]
    assert low <= overall["gamma 1"]["speedup"] <= high
    assert overall["gamma 1"]["peak_memory_bytes"] > 1e7


def test_it_writes_csv_and_a_report_with_its_charts(run, model, prompts, tmp_path):
    (report := tmp_path / "r.html").write_text("old")
    files = ("--report", report, "--csv", tmp_path / "r.csv", "--force")
    assert run("bench", "--prompts", prompts, "--draft", model, "--max-tokens", 12, *files)[0] == 0
    for part in ("Chart: Speed-up by task", "Chart: Speed against γ", '<pre><span class="plain">'):
        assert part in report.read_text()
    facts = dict(re.findall("<dt>(.*)</dt><dd>(.*)</dd>", report.read_text()))
    assert {"CPU", "α", "E", "c", "v"} <= facts.keys()
    assert (facts["Threads"], facts["Weights"]) == ("1", "as stored, F32")
    assert facts["Version"] == f"Foredraft {version('foredraft')}"
    assert facts["Draft"].startswith(f"none (plain); {model} (speculative, gamma 1")
    assert facts["Command"].startswith(f"foredraft bench --model {model} --threads 1 --prompts")
    (chart,) = re.findall('against γ" src="[^,]*,([^"]*)', report.read_text())
    assert re.findall("fixed γ|speculative", base64.b64decode(chart).decode()) == ["fixed γ"]
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text("utf-8-sig").splitlines()))
    assert {row["task"] for row in rows} == {"[b]old", "'=qa", "overall"}
    assert (rows[-2]["configuration"], rows[-2]["guesses_per_step"][0]) == ("gamma 3", "2")


def test_a_sweep_weighs_speed_against_quality(run, checkpoint, prompts, tmp_path):
    arguments = ["--draft", checkpoint(seed=1), "--gamma", 3, "--verify", "lenient"]
    arguments += ["--sweep", "lenience=1,1e-9", "--max-loss", 0, "--metric", "divergence"]
    arguments += ["--prompts", prompts, "--max-tokens", 12, "--report", tmp_path / "r.html"]
    summary = json.loads(run("bench", "--json", *arguments)[1])
    scores = summary["quality"]["scores"]
    assert scores["lenience 1"]["loss"] == 0 < scores["lenience 1e-9"]["loss"]
    assert scores[summary["quality"]["fastest_within_loss"]]["loss"] == 0
    assert not summary["outputs_matched"]
    assert "Chart: Speed against BLEU" in (tmp_path / "r.html").read_text()


def test_ctrl_c_keeps_the_prompts_that_are_done(run, prompts, monkeypatch):
    def interleave(*given, whole=bench.interleave):
        yield next(whole(*given))
        raise KeyboardInterrupt

    monkeypatch.setattr(bench, "interleave", interleave)
    status, out, _ = run("bench", "--prompts", prompts, "--max-tokens", 4, "--json")
    assert (status, list(json.loads(out)["tasks"])) == (130, ["[b]old"])


def test_answers_of_one_token_are_reported(run, tmp_path):
    assert run("bench", "--limit", 1, "--max-tokens", 1, "--report", tmp_path / "r.html")[0] == 0


def test_without_a_usable_prompt_there_is_no_run(run, tmp_path):
    (file := tmp_path / "p.txt").write_text("x" * 300)
    status, out, err = run("bench", "--prompts", file)
    assert (status, out) == (2, "")
    assert "line 1: The prompt has" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--report", __file__], "exists"),
        (["--csv", "missing/r.csv"], "cannot be written"),
        (["--compare", "lookup"], "--compare takes options"),
        (["--compare", "--draft 'x"], "Check its quotes"),
        (["--compare", "--gama 3"], "--gama"),
        (["--compare", "--draft ./nowhere"], "is not a folder"),
        (["--sweep", "gamma"], "--sweep takes an option and values"),
        (["--sweep", "gamma=2,many"], "gamma must be auto"),
        (["--sweep", "lenience=0.5"], "Set verify to lenient"),
        (["--sweep", "seed=1,2,3"] * 30, "more than 64"),
        (["--max-loss", "nan"], "max-loss must be"),
        (["--metric", "chrf"], "rouge-l, bleu, divergence"),
    ],
)
@pytest.mark.usefixtures("unloaded")
def test_a_mistake_is_found_before_any_weights_are_read(run, arguments, message):
    status, out, err = run("bench", *arguments)
    assert (status, out) == (2, "")
    assert message in err
