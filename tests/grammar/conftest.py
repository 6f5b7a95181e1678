import pytest

from foredraft import LLM


@pytest.fixture(scope="session")
def target(checkpoint):
    return checkpoint("llama", chat=True, eos_token_id=None)


@pytest.fixture(scope="session")
def llm(target):
    return LLM(target, threads=1)
