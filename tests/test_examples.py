import re
import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_custom_drafter_saves_steps_and_changes_nothing(monkeypatch, capsys):
    output = run("custom_drafter.py", monkeypatch, capsys)
    assert "Same answer: True" in output
    assert float(re.search(r"([\d.]+) tokens a step", output)[1]) > 1


def test_the_markov_chain_moves_and_is_the_plain_one(monkeypatch, capsys):
    output = run("markov_chain.py", monkeypatch, capsys, "2000")
    assert "Same chain: True" in output
    assert 50 < int(output.split()[0]) < 400
