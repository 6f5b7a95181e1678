import logging
import sys

import pytest

from foredraft import cli
from foredraft.api.models import Models


@pytest.fixture(scope="session")
def model(checkpoint):
    return checkpoint(chat=True, eos_token_id=None)


@pytest.fixture
def run(monkeypatch, capsys, model):
    """Gives the exit status, stdout and stderr."""

    def run(command, *arguments):
        given = [command, "--model", model, "--threads", 1, *arguments]
        monkeypatch.setattr(sys, "argv", ["foredraft", *map(str, given)])
        monkeypatch.setattr(logging.getLogger("foredraft"), "handlers", [])
        monkeypatch.setenv("COLUMNS", "160")
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    yield run
    logging.getLogger("foredraft").setLevel(logging.NOTSET)


@pytest.fixture
def prompts(tmp_path):
    """The second is too long for the model."""
    (file := tmp_path / "p.csv").write_text(f"prompt,category\nOne,[b]old\n{'x' * 300},qa\nTwo,=qa")
    return file


@pytest.fixture
def unloaded(monkeypatch):
    """Fails a test that reads any weights."""
    monkeypatch.setattr(Models, "_load", lambda *given: pytest.fail("Weights were read."))
