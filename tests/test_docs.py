import re
from pathlib import Path

import pytest
from typer.main import get_command

from foredraft import Stats, cli

DOCS = Path(__file__).parents[1] / "docs"
REFERENCE = (DOCS / "reference.md").read_text()
MANUAL = "".join(page.read_text() for page in DOCS.glob("*.md"))


def test_the_python_example_runs(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", REFERENCE, re.S)
    exec(example, {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("command", get_command(cli.app).commands.values(), ids=lambda c: c.name)
def test_every_flag_is_documented(command):
    flags = {name for option in command.params for name in option.opts if name.startswith("--")}
    assert flags
    assert flags <= set(re.findall(r"--[a-z-]+", MANUAL))


def test_every_figure_is_documented():
    assert set(Stats.__dataclass_fields__) <= set(re.findall(r"[`.](\w+)`", REFERENCE))
