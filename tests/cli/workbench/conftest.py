import pytest

from foredraft.loading.models import Models


@pytest.fixture(scope="session")
def model(checkpoint):
    return checkpoint(chat=True, eos_token_id=None)


@pytest.fixture
def run(invoke, model):
    return lambda command, *arguments: invoke(command, "--model", model, "--threads", 1, *arguments)


@pytest.fixture
def prompts(tmp_path):
    """The second is too long for the model."""
    (file := tmp_path / "p.csv").write_text(f"prompt,category\nOne,[b]old\n{'x' * 300},qa\nTwo,=qa")
    return file


@pytest.fixture
def unloaded(monkeypatch):
    """Fails a test that reads any weights."""
    monkeypatch.setattr(Models, "_load", lambda *given: pytest.fail("Weights were read."))
