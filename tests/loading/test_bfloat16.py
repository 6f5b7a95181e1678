import numpy as np
import pytest
import torch
from runtimes.passes import prefill, same_bits, text

from foredraft import LLM
from foredraft.api.llm import runner_of
from foredraft.core.contracts import chain
from foredraft.core.errors import InputError
from foredraft.loading.runtimes import RuntimeOptions

TOKENS = text(40)


def target(folder, dtype=None):
    return runner_of(LLM(str(folder), runtime="native", dtype=dtype, draft="none")).target


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_bfloat16_logits_are_near_those_in_float32(checkpoint, stored):
    folder = checkpoint(dtype=stored)
    exact, rounded = (prefill(target(folder, dtype), TOKENS) for dtype in (None, "bfloat16"))
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.05


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_token_has_the_same_bits_alone_and_in_prefill(checkpoint, kind):
    model = target(checkpoint(kind), torch.bfloat16)
    cache, alone = model.open(), []
    for token in TOKENS:
        alone.append(model.forward([chain(cache, [token], 1)]))
        cache.commit([0])
    assert same_bits(np.vstack(alone), prefill(model, TOKENS))


def test_float32_is_what_the_native_runtime_does_anyway(checkpoint):
    named, unnamed = (prefill(target(checkpoint(), dtype), TOKENS) for dtype in ("float32", None))
    assert same_bits(named, unnamed)


def test_cpu_without_the_instructions_says_so_once_and_works(checkpoint, monkeypatch, caplog):
    monkeypatch.setenv("FOREDRAFT_KERNELS", "portable")
    llm = LLM(str(checkpoint()), runtime="native", dtype="bfloat16", draft="self:int8")
    drafted = llm.generate("Hello", max_tokens=8, temperature=0)
    assert (
        drafted.token_ids
        == llm.generate("Hello", max_tokens=8, temperature=0, draft="none").token_ids
    )
    assert caplog.text.count("no bfloat16 instructions") == 1


def test_dtype_alone_selects_torch():
    assert RuntimeOptions(dtype="bfloat16").check().torch_option == "dtype"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "float32 or bfloat16, not 'float16'"),
        ({"dtype": "bfloat16", "weights": "int4"}, "Remove dtype or weights"),
    ],
)
def test_native_runtime_refuses_a_dtype_that_it_cannot_honour(options, message):
    with pytest.raises(InputError, match=message):
        RuntimeOptions("native", **options).check()
