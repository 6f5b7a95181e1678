import json
import shlex

import pytest

from foredraft.workbench.advice import costs


def test_its_own_settings_run(run, model, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "_draft_token_seconds", lambda draft: 0.1)
    monkeypatch.setattr(costs, "_pass_seconds", lambda target, tokens: 1)
    arguments = ("advise", "--prompts", prompts, "--max-tokens", 20, "--weights", "int8")
    arguments += ("--draft", "auto", "--draft", model)
    status, out, _ = run(*arguments, "--json", "--report", tmp_path / "r.html")
    advice = json.loads(out)
    assert (status, advice["best"], len(advice["skipped"])) == (0, str(model), 1)
    assert {each["draft"] for each in advice["candidates"][1:]} == {"lookup", "recycle"}
    assert list(advice["settings"]) == ["foredraft", "transformers", "vllm", "llama.cpp"]
    for part in (
        "Chart: Speed-up by task",
        "Chart: Speed against γ",
        '</span><span class="guess">',
    ):
        assert part in (tmp_path / "r.html").read_text()

    command = shlex.split(advice["settings"]["foredraft"])[1:]
    assert "int8" in command
    assert json.loads(run(*command, "Hi", "--max-tokens", 9, "--json")[1])["stats"]["accepted"]
    assert advice["settings"]["vllm"] in run(*arguments)[1]


def test_answers_of_one_token_gain_nothing(run):
    assert "Nothing will help" in run("advise", "--limit", 2, "--max-tokens", 1)[1]


@pytest.mark.usefixtures("unloaded")
def test_metadata_alone_loads_nothing(run, model, checkpoint):
    assert "only 1.0 times smaller" in run("advise", "--draft", model, "--metadata-only")[1]
    status, out, _ = run("advise", "--draft", checkpoint("t5"))
    assert status == 0
    assert "Nothing will help: no candidate can draft" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--report", __file__], "exists"),
        (["--prompts", "missing.txt"], "cannot be read"),
        (["--draft", "none"], "Leave --draft none out"),
        (["--draft", "self:int2"], "no drafter called"),
        (["--draft", "self:skip=missing.json"], "missing.json"),
        (["--verify", "block"], "Remove --verify"),
        (["--minutes", "nan"], "minutes must be"),
    ],
)
@pytest.mark.usefixtures("unloaded")
def test_a_mistake_is_found_before_any_weights_are_read(run, arguments, message):
    status, out, err = run("advise", *arguments)
    assert (status, out) == (2, "")
    assert message in err
