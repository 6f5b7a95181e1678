import gc
import io
import json
import logging
import shutil
import signal
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
# For a long search, with: pytest --hypothesis-profile long
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=2000
)
settings.load_profile("seeded")


def pytest_configure():
    """A shell starts a background job with Ctrl-C ignored, which every subprocess inherits."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})


def pytest_collection_modifyitems(items):
    """Ray's test takes longest, so it goes first. That also keeps it apart from the other servers,
    which could take its port in the time before Ray binds it."""
    items.sort(key=lambda item: item.path.name != "test_cluster.py")


def pytest_collection_finish():
    """Or every full garbage collection would walk through all of torch and transformers."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def _cache_folder(tmp_path_factory):
    """No test reads or writes the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOREDRAFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint("gpt2", seed=1) is the folder of a tiny model. Copy it before changing it."""
    import tiny

    made = {}

    def make(kind="llama", **options):
        key = repr((kind, sorted(options.items())))
        if key not in made:
            made[key] = tiny.save(tmp_path_factory.mktemp(kind), kind, **options)
        return made[key]

    return make


@pytest.fixture
def invoke(monkeypatch, capsys):
    """Runs `foredraft` in this process, and gives the exit status, stdout and stderr."""
    from foredraft import cli

    def invoke(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["foredraft", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        monkeypatch.setattr(logging.getLogger("foredraft"), "handlers", [])
        monkeypatch.setenv("COLUMNS", "160")
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    yield invoke
    logging.getLogger("foredraft").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def target(checkpoint):
    """It has no end token, so its answers are as long as a test asks."""
    return checkpoint("llama", chat=True, eos_token_id=None)


@pytest.fixture(scope="session")
def llm(target):
    from foredraft import LLM

    return LLM(target, threads=1)


@pytest.fixture
def configured(target, tmp_path_factory):
    """configured(top_k=3) loads the target with just that generation config."""

    from foredraft import LLM

    def load(**written):
        folder = shutil.copytree(target, tmp_path_factory.mktemp("configured") / "model")
        (folder / "generation_config.json").write_text(json.dumps(written))
        return LLM(folder, threads=1)

    return load


@pytest.fixture
def passes(monkeypatch):
    """The model and the segments of each pass."""
    from foredraft.runtimes.native.model import NativeModel

    seen, forward = [], NativeModel.forward

    def spy(model, segments, groups=()):
        seen.append((model, segments))
        return forward(model, segments, groups)

    monkeypatch.setattr(NativeModel, "forward", spy)
    return seen
