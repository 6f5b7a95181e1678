"""A cache that cannot return to every prefix says so, and `cached_tokens` is then the truth."""

import pytest
import tiny
from runtimes.torch.modules import (
    assert_close,
    build,
    opened,
    reference,
    shared_model,
    text,
    wrap,
)

from foredraft import LLM
from foredraft.core.contracts import chain, reusable_prefix, rewind
from foredraft.runtimes.renumbered import Renumbered


def embedded(module):
    """The length of each pass from now on."""
    lengths = []
    module.get_input_embeddings().register_forward_hook(lambda _, i, o: lengths.append(o.shape[1]))
    return lengths


def decoded(model, tokens):
    cache = model.open()
    model.forward([chain(cache, tokens, 1)])
    cache.commit(range(len(tokens)))
    return cache


def llm_of(module, **options):
    module.generation_config.eos_token_id = None
    return LLM(module, tokenizer=tiny.byte_tokenizer(), draft="none", **options)


@pytest.mark.parametrize(
    ("prompt", "kept"),
    [([*text(9), 4, 5, 6], 9), ([*text(9), 4], 9), (text(9), 0), ([*text(9)[:8], 1, 4], 0)],
)
def test_recurrent_state_is_reused_only_by_a_text_that_continues_it(prompt, kept):
    model = wrap(module := build("lfm2"))
    expected, cache = reference(module, prompt)[-1:], decoded(model, text(9))
    assert reusable_prefix(cache, prompt, len(prompt) - 1) == kept
    rewind(cache, prompt)
    lengths = embedded(module)
    assert_close(model.forward([chain(cache, prompt[cache.length :], 1)]), expected)
    assert (cache.length, lengths) == (kept, [len(prompt) - kept])


def test_tokens_that_the_state_has_not_seen_or_has_dropped_are_not_reusable():
    model = shared_model("lfm2")
    assert reusable_prefix(opened(model, text(9)), text(20)) == 0  # Their prefill is still due.
    cache = decoded(model, text(9))
    model.forward([chain(cache, [4], 1)])
    cache.commit([])
    assert reusable_prefix(cache, [*text(9), 5, 6]) == 0


def test_a_model_that_forgets_its_state_in_a_prefill_reuses_nothing():
    def forget(_, args, named):
        if named["input_ids"].shape[1] > 1:
            named = {name: value for name, value in named.items() if "cache" not in name}
        return args, named

    (module := build("lfm2")).register_forward_pre_hook(forget, with_kwargs=True)
    assert reusable_prefix(decoded(wrap(module), text(9)), [*text(9), 4, 5]) == 0


def test_a_renumbered_cache_has_the_limits_of_its_inner_one():
    cache = decoded(Renumbered(shared_model("lfm2"), {3: 4, 4: 3}, 64), text(9))
    assert [reusable_prefix(cache, text(9), most) for most in (8, 9)] == [0, 9]


@pytest.mark.parametrize(("length", "kept"), [(12, [5, 12, 12]), (20, [0, 0, 16])])
def test_long_rope_keys_are_not_reusable_below_the_threshold(length, kept):
    cache = opened(shared_model("phi3+longrope"), text(length))
    for each in (cache, cache.prefix(length)):
        assert [reusable_prefix(each, text(length), most) for most in (5, 15, 16)] == kept


@pytest.mark.parametrize(
    ("kind", "continued", "cut"),
    [("lfm2", 23, 0), ("openai-gpt", 0, 0), ("phi3+longrope", 23, 0), ("llama", 23, 10)],
)
def test_cached_tokens_are_those_that_no_pass_computes_again(kind, continued, cut):
    llm, fresh = llm_of(module := build(kind)), llm_of(build(kind), prefix_cache_mb=0)
    first = text(20) + llm.generate(text(20), max_tokens=4).token_ids
    lengths = embedded(module)
    for prompt, cached in (([*first, 7, 8], continued), ([*first[:10], 1], cut)):
        lengths.clear()
        result = llm.generate(prompt, max_tokens=8)
        assert (result.stats.cached_tokens, lengths[0]) == (cached, len(prompt) - cached)
        assert result.token_ids == fresh.generate(prompt, max_tokens=8).token_ids
