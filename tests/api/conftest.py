import json
import shutil

import pytest

from foredraft import LLM
from foredraft.runtimes.native.model import NativeModel


@pytest.fixture(scope="session")
def target(checkpoint):
    """It has no end token, so its answers are as long as a test asks."""
    return checkpoint("llama", chat=True, eos_token_id=None)


@pytest.fixture(scope="session")
def llm(target):
    return LLM(target, threads=1)


@pytest.fixture
def configured(target, tmp_path_factory):
    """configured(top_k=3) loads the target with just that generation config."""

    def load(**written):
        folder = shutil.copytree(target, tmp_path_factory.mktemp("configured") / "model")
        (folder / "generation_config.json").write_text(json.dumps(written))
        return LLM(folder, threads=1)

    return load


@pytest.fixture
def passes(monkeypatch):
    """The model and the segments of each pass."""
    seen, forward = [], NativeModel.forward

    def spy(model, segments, groups=()):
        seen.append((model, segments))
        return forward(model, segments, groups)

    monkeypatch.setattr(NativeModel, "forward", spy)
    return seen
