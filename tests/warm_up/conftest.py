import pytest

from foredraft import LLM


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache folder, and a table that is whole after a few hundred tokens."""
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("foredraft.warm_up.building.TABLE_TOKENS", 600)
    monkeypatch.setattr("foredraft.warm_up.building._SAVED_EVERY", 200)
    return tmp_path / "cache"


@pytest.fixture
def load(target):
    return lambda model=target, **options: LLM(model, threads=1, **options)
