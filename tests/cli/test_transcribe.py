import json
import re
import sys

import numpy as np
import pytest
from speech.sounds import babble, clips, silence, spoken, words, write
from speech.whisper import TINY, load

from foredraft import cli
from foredraft.api.llm import runner_of
from foredraft.cli.options import SharedOptions
from foredraft.core.errors import InputError
from foredraft.speech.decoder import WhisperDecoder


@pytest.fixture
def run(invoke, monkeypatch):
    monkeypatch.setattr(cli, "hide_torch", lambda: None)  # transformers has already seen it.
    return lambda *arguments, model=TINY: invoke("transcribe", "--model", model, *arguments)


@pytest.fixture(scope="module")
def llm():
    return load()


@pytest.fixture
def loaded(monkeypatch, llm):
    monkeypatch.setattr(SharedOptions, "load", lambda *arguments, **options: llm)


def assert_is_the_second_clip(out):
    assert re.fullmatch(r"[A-Z][a-z -]+\.\n", out)
    assert words(out) == spoken()[1]


def test_the_text_goes_to_stdout_and_the_rest_to_stderr(run, tmp_path):
    status, out, err = run(write(tmp_path / "a.wav", clips()[1]), "--threads", 1)
    assert status == 0
    assert_is_the_second_clip(out)
    assert "Language: en\n" in err
    assert "tokens per step" in err


def test_each_format_is_what_the_method_gives(run, loaded, llm, tmp_path):
    path = write(tmp_path / "a.wav", np.concatenate([clips()[1], silence(40), clips()[2]]))
    result = llm.transcribe(path)
    first, second = result.segments
    assert run(path, "--format", "srt")[1] == result.to_srt()
    assert run(path, "--format", "vtt")[1] == result.to_vtt()
    lines = run(path, "--timestamps")[1].splitlines()
    assert lines[0].startswith("[00:00:00.000 --> 00:00:0")
    assert [line.split("] ")[1] for line in lines] == [first.text, second.text]
    printed, expected = json.loads(run(path, "--json")[1]), result.to_dict()
    assert printed.pop("stats").keys() == expected.pop("stats").keys()
    assert printed == expected


@pytest.mark.parametrize(
    ("trouble", "code", "form"),
    [(KeyboardInterrupt(), 130, "json"), (InputError("It broke."), 2, "text")],
)
def test_an_early_end_keeps_what_was_done(run, loaded, monkeypatch, tmp_path, trouble, code, form):
    decode = WhisperDecoder.decode

    def only_once(self, *arguments, **options):
        if self.language:
            raise trouble
        return decode(self, *arguments, **options)

    monkeypatch.setattr(WhisperDecoder, "decode", only_once)
    path = write(tmp_path / "a.wav", np.concatenate([clips()[1], silence(40), clips()[2]]))
    status, out, _ = run(path, "--format", form)
    assert status == code
    if form == "json":
        assert json.loads(out)["finish_reason"] == "length"
        out = json.loads(out)["text"] + "\n"
    assert_is_the_second_clip(out)


def test_a_terminal_gets_a_bar_and_no_control_codes(run, loaded, llm, monkeypatch, tmp_path):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: True, raising=False)
    tokenizer = runner_of(llm).checkpoint.tokenizer
    monkeypatch.setattr(tokenizer, "decode", lambda tokens: "\x1b[2J[red]hi")
    _, out, err = run(write(tmp_path / "a.wav", clips()[1]))
    assert out == "\\x1b[2J[red]hi\n"
    assert "Transcribing" in err


def test_silence_prints_nothing_and_says_why(run, loaded, tmp_path):
    assert run(write(tmp_path / "a.wav", silence(40))) == (0, "", "No speech was found.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.wav"], "cannot be read"),
        (["cut.wav"], "is truncated"),
        (["a.wav", "--language", "Elvish"], "has no language"),
        (["a.wav", "--format", "doc"], "text, srt, vtt, json"),
        (["a.wav", "--json", "--format", "srt"], "Give only one"),
        (["a.wav", "--max-tokens", 0], "max_tokens must be"),
    ],
)
def test_a_mistake_is_found_before_the_model_is_needed(
    run, monkeypatch, tmp_path, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cut.wav").write_bytes(write(tmp_path / "a.wav", babble(1)).read_bytes()[:9000])
    status, out, err = run(*arguments, model=tmp_path)
    assert (status, out) == (2, "")
    assert message in err


def test_a_text_model_is_refused(run, checkpoint, tmp_path):
    status, _, err = run(write(tmp_path / "a.wav", babble(1)), model=checkpoint())
    assert status == 2
    assert "reads text, not audio" in err
