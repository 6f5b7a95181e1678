"""A damaged GGUF file runs or is refused with a message. Here, so that the sanitizers watch."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
from gguf_files import random_llama, write
from hypothesis import given
from hypothesis import strategies as st
from native.parts import BLOCK_FORMATS, runtime

from foredraft.core.contracts import chain
from foredraft.core.errors import ForedraftError
from foredraft.hub.registry import open_checkpoint
from foredraft.runtimes.native.loader import NativeLoader

EDGES = [0, 1, 2, 3, 5, 31, 32, 33, 255, 256, 4096, 2**24, 2**31 - 1, -1]
KEYS = [
    *(key for key in random_llama(experts=2)[0] if key.startswith("llama.")),
    *("llama.attention.key_length", "llama.rope.dimension_count", "llama.rope.freq_base"),
    *("llama.rope.scaling.factor", "tokenizer.ggml.eos_token_id", "tokenizer.ggml.model"),
]


@cache
def model():
    return random_llama(2, [format.name for format in reversed(BLOCK_FORMATS)], width=256)


def run(path):
    checkpoint = open_checkpoint(str(path))
    loaded = NativeLoader(checkpoint, "stored").load(runtime())
    tokens = checkpoint.tokenizer.encode("Hello", 100, add_special_tokens=True)[: loaded.context]
    assert all(token >= 0 for token in checkpoint.generation_config["eos_token_id"])
    return loaded.forward([chain(loaded.open(), tokens, 1)])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed") / "model.gguf"


@pytest.fixture(scope="module")
def whole(path):
    data = Path(write(path, *model())).read_bytes()
    assert run(path).shape == (1, 257)
    return data


@given(st.data())
def test_changed_bytes(path, whole, data):
    table = whole.index(b"token_embd.weight")
    places = st.integers(0, 700) | st.integers(table, table + 700) | st.integers(0, len(whole) - 1)
    changed = bytearray(whole)
    for at in data.draw(st.lists(places, min_size=1, max_size=3)):
        changed[at] = data.draw(st.integers(0, 255))
    path.write_bytes(changed)
    with suppress(ForedraftError):
        assert len(run(path)) == 1


@given(
    st.dictionaries(
        st.sampled_from(KEYS),
        st.sampled_from([*EDGES, None, 0.5, float("nan"), "llama", [1, 2], True]),
        min_size=1,
        max_size=2,
    )
)
def test_changed_settings(path, changes):
    settings, tensors = model()
    write(path, settings | changes, tensors)
    with suppress(ForedraftError):
        assert len(run(path)) == 1
