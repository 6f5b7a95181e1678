import numpy as np
import pytest
from runtimes.passes import same_bits

from foredraft import LLM, _native
from foredraft.core.contracts import TOKEN_GROUP, chain, has_shortlist
from foredraft.hub.registry import open_checkpoint
from foredraft.runtimes.native.loader import NativeLoader

TEXTS = [
    "The museum opens at nine, and the first tour of the old workshops leaves half an hour later.",
    "Музей открывается в девять, и первая экскурсия начинается через полчаса.",
    "博物馆九点开门，第一场参观在半小时后开始。",  # noqa: RUF001
]


def draft(name):
    runtime = _native.Runtime(_native.available_kernels()[0], 2)
    return NativeLoader(open_checkpoint(str(name)), "int8", draft=True).load(runtime)


@pytest.fixture(scope="module")
def real():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return draft(name), open_checkpoint(name).tokenizer


@pytest.mark.parametrize("text", TEXTS, ids=["English", "Russian", "Chinese"])
def test_a_tenth_of_the_output_layer_mostly_holds_the_top_token_in_any_script(real, text):
    model, tokenizer = real
    tokens = tokenizer.encode(text, len(text), add_special_tokens=False)
    whole = model.forward([chain(model.open(), tokens, len(tokens))])
    cache, found = model.open(), []
    for token, exact in zip(tokens, whole, strict=True):
        [logits] = model.forward([chain(cache, [token], 1)], [0])
        cache.commit([0])
        scored = np.isfinite(logits)
        assert scored[:TOKEN_GROUP].all()
        assert scored.mean() < 0.1
        assert same_bits(logits[scored], exact[scored])
        found.append(scored[exact.argmax()])
    assert np.mean(found) > 0.7


def test_only_a_large_output_layer_gets_one(real, checkpoint):
    assert has_shortlist(real[0])
    assert not has_shortlist(draft(checkpoint()))


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "seed": 2}])
def test_a_vocabulary_of_any_size_drafts_the_tokens_of_plain_decoding(checkpoint, options):
    folder = checkpoint(vocab_size=16411, hidden_size=128, eos_token_id=None)
    assert has_shortlist(draft(folder))
    llm = LLM(folder, draft="self:int8", threads=2)
    drafted = llm.generate("Hello", max_tokens=40, gamma=3, **options)
    plain = llm.generate("Hello", max_tokens=40, draft="none", **options)
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.accepted > 10
