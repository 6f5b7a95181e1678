import sqlite3
import tracemalloc
from contextlib import closing

import numpy as np
import pytest

from foredraft.core.errors import InputError
from foredraft.training.store import Store
from foredraft.training.targets import TOP_K, SoftTargets
from foredraft.workbench.prompt_files import Case


def fill(store, texts):
    store.read((Case(text, "other", "here") for text in texts), {}, resuming=False)
    store.split(lambda prompt, place: True, None)


def test_a_prompt_that_is_listed_twice_is_never_both_trained_on_and_held_out(tmp_path):
    texts = [f"prompt {n}" for n in range(20)]
    with closing(Store(tmp_path / "answers")) as store:
        fill(store, texts * 3)
        held, training = list(store.held_out_prompts()), map(store.prompt, range(store.training))
        assert len(held) == 4
        assert held != texts[:4]
        assert sorted([*held, *training]) == sorted(texts)


def test_memory_does_not_grow_with_the_prompts(tmp_path):
    shape = (8, TOP_K)
    targets = SoftTargets(
        np.ones(8, np.int32), np.ones(shape, np.int32), np.ones(shape, np.float32)
    )

    def peak(count):
        tracemalloc.start()
        with closing(Store(tmp_path / str(count))) as store:
            fill(store, (f"{n:>2000}" for n in range(count)))
            while store.answered < store.training:
                store.add([targets] * 100, 1)
            assert all(store.targets(n).answer.sum() == 8 for n in range(store.training))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(2000) < peak(100) + 300_000  # The larger run stores 12 MB.


def test_a_later_format_is_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "answers")) as db:
        db.execute("PRAGMA user_version = 2")
    written = path.read_bytes()
    with pytest.raises(InputError, match="has format 2"):
        Store(path)
    assert path.read_bytes() == written
