import threading

import pytest
from server.hosting import hosted

from foredraft import LLM
from foredraft.runtimes.native.model import NativeModel
from foredraft.server.models import Served


@pytest.fixture(scope="session")
def endless(checkpoint):
    """It has no end token, so its answers are as long as a test asks."""
    return checkpoint("llama", chat=True, eos_token_id=None, max_position_embeddings=8192)


@pytest.fixture(scope="session")
def oracle(endless):
    return LLM(endless, draft="none", threads=1, prefix_cache_mb=0)


@pytest.fixture(scope="session")
def host(endless):
    """A fixed gamma makes it guess, although so small a model gains nothing by it."""
    with hosted(
        Served("tiny", LLM(endless, draft=["lookup", "recycle"], gamma=3, threads=1))
    ) as it:
        yield it


@pytest.fixture
def brake(monkeypatch):
    """Every pass waits while this event is clear."""
    released, forward = threading.Event(), NativeModel.forward

    def braked(*args, **options):
        released.wait(30)
        return forward(*args, **options)

    monkeypatch.setattr(NativeModel, "forward", braked)
    yield released
    released.set()
