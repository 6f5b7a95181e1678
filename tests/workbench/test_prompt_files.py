import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft import ForedraftError
from foredraft.workbench.prompt_files import builtin_cases, iter_cases, read_cases

EXPECTED = [("Why, then?", "qa"), ("Grüße; bitte", "talk")]
RECORDS = [json.dumps({"prompt": p, "category": c}, ensure_ascii=False) for p, c in EXPECTED]


def read(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return [(case.prompt, case.category) for case in read_cases(path)]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n\n") + "\n",
        lambda text: f"```data\n{text}\n```\n",
    ],
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.jsonl", "\n".join(RECORDS)),
        ("p.json", "[\n" + ",\n".join(RECORDS) + "\n]"),
        ("p.json", "\n".join(RECORDS)),
        ("p.json", json.dumps([json.loads(record) for record in RECORDS], indent=2)),
        ("63", "\n".join(RECORDS)),
        ("p.csv", 'prompt,category\n"Why, then?",qa\nGrüße; bitte,talk'),
        ("p.CSV", 'Category; Prompt\nqa;Why, then?\n;\ntalk;"Grüße; bitte"'),
        ("p.csv", "My prompts\nPROMPT\tcategory\nWhy, then?\tqa\nGrüße; bitte\ttalk"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, text, resave):
    assert read(tmp_path, name, resave(text)) == EXPECTED


def test_plain_text_has_a_prompt_a_line(tmp_path):
    assert read(tmp_path, "p.txt", "one\r\n\r\ntwo") == [("one", "other"), ("two", "other")]


def test_turns_give_their_first_and_messages_stay_a_conversation(tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    lines = [json.dumps({"turns": ["first", "second"]}), json.dumps({"messages": messages})]
    assert read(tmp_path, "p.jsonl", "\n".join(lines)) == [("first", "other"), (messages, "other")]


@given(st.lists(st.text().filter(str.strip), min_size=1, max_size=4))
def test_any_text_survives_json_lines(tmp_path_factory, prompts):
    content = "\n".join(json.dumps({"prompt": p}, ensure_ascii=False) for p in prompts)
    assert [p for p, _ in read(tmp_path_factory.mktemp("p"), "p.jsonl", content)] == prompts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", " \n", "holds no prompts"),
        ("p.txt", "fine\nGrüße".encode("cp1252"), "not UTF-8 text, at line 2"),
        ("p.txt", "hello".encode("utf-16-le"), "Save it as UTF-8"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": }', "line 2"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"text": "b"}', "line 3: there is no prompt"),
        pytest.param("p.json", "[" * 100_000, "not valid JSON", id="nested"),
        ("p.json", '[\n{"prompt": "a"},\n{\n"prompt": 1}]', "line 3: there is no prompt"),
        ("p.json", '[\n{"prompt": "a"},\n', "line 2 is not valid JSON: The list is not closed"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n', "line 2 is not valid JSON"),
        ("p.jsonl", '{"messages": [{"role": "user"}]}', "line 1: message 1 needs"),
        ("p.csv", "prompt,Prompt\na,b", "two columns"),
        ("p.csv", "question\nWhy?", 'no "prompt" column'),
        ("p.csv", "prompt\nWhy, then?", "line 2: there are more cells"),
        ("p.csv", 'prompt\n"Why?\nHow?', "line 2: .* Check its quotes"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(ForedraftError, match=message):
        read(tmp_path, name, content)


def test_a_fence_inside_a_prompt_is_kept(tmp_path):
    prompt = "Mend this:\n```\nx = \n```"
    assert read(tmp_path, "p.csv", f'```csv\nprompt\n"{prompt}"\n```') == [(prompt, "other")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", "Prompt;Reference\nSix times seven?;42\nHello;"),
        ("p.jsonl", '{"prompt": "a", "reference": 42}\n{"prompt": "b", "reference": null}'),
        ("p.jsonl", '{"turns": ["a", "b"], "reference": ["42", "43"]}\n{"prompt": "b"}'),
    ],
)
def test_a_prompt_may_have_a_reference(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    assert [case.reference for case in read_cases(path)] == ["42", None]


@pytest.mark.parametrize(
    ("name", "head", "line"),
    [("p.txt", "", "%s\n"), ("p.csv", "prompt\n", "%s\n"), ("p.jsonl", "", '{"prompt": "%s"}\n')],
)
def test_iterating_holds_one_record_at_a_time(tmp_path, name, head, line):
    (path := tmp_path / name).write_text(head + line % ("word " * 400) * 1000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in iter_cases(path)) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()


def test_only_reading_a_whole_file_limits_its_length(tmp_path, monkeypatch):
    monkeypatch.setattr("foredraft.workbench.prompt_files.MAX_TEXT_BYTES", 100)
    (path := tmp_path / "p.txt").write_text("word\n" * 50)
    assert len(list(iter_cases(path))) == 50
    with pytest.raises(ForedraftError, match="longer than the limit"):
        read_cases(path)
    path.write_text("word\n" + "word" * 50)
    with pytest.raises(ForedraftError, match="line 2 is longer than the limit"):
        list(iter_cases(path))


def test_every_six_built_in_prompts_cover_the_tasks():
    tasks = [case.category for case in builtin_cases()]
    assert len(set(tasks)) == 6
    assert tasks == tasks[:6] * 3
