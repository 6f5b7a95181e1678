import random
from functools import cache

import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft import LLM, ForedraftError
from foredraft.control.estimates import MovingRatio
from foredraft.drafters.beams import BeamDrafter, Level


@cache
def pair(name, **options):
    """Ours, and transformers' own."""
    config = transformers.AutoConfig.from_pretrained(name)
    head = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    theirs = getattr(transformers, head).from_pretrained(name, dtype=torch.float32)
    return LLM(name, draft="none", threads=1, **options), theirs


def searched(model, prompt, count, beams, **options):
    output = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=count,
        num_beams=beams,
        **options,
    )
    return output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


@pytest.fixture(scope="module")
def ending(checkpoint):
    """With many end tokens, beams finish at all lengths."""
    return lambda kind: checkpoint(kind, eos_token_id=list(range(tiny.END - 11, tiny.END + 1)))


@settings(max_examples=16)
@given(
    kind=st.sampled_from(["llama", "bart"]),
    prompt=st.lists(st.integers(0, 200), min_size=1, max_size=6),
    beams=st.integers(2, 5),
    count=st.integers(1, 30),
    options=st.fixed_dictionaries(
        {
            "length_penalty": st.sampled_from([-1.0, 0.0, 1.0, 2.0]),
            "early_stopping": st.sampled_from([True, False, "never"]),
            "repetition_penalty": st.sampled_from([1.0, 1.5]),
            "no_repeat_ngram_size": st.sampled_from([0, 2]),
        }
    ),
)
def test_the_search_is_that_of_transformers(ending, kind, prompt, beams, count, options):
    ours, theirs = pair(ending(kind))
    result = ours.generate(prompt, max_tokens=count, beams=beams, **options)
    assert result.token_ids == searched(theirs, prompt, count, beams, **options)


@pytest.mark.parametrize("kind", ["llama", "t5", "bart"])
def test_the_torch_runtime_searches_alike_with_or_without_trees(checkpoint, kind):
    ours, theirs = pair(checkpoint(kind), runtime="torch")
    result = ours.generate([5, 6, 7], max_tokens=14, beams=3, draft="lookup")
    assert result.token_ids == searched(theirs, [5, 6, 7], 14, 3)


@pytest.mark.parametrize("gamma", ["auto", 1, 3])
@pytest.mark.parametrize("draft", ["auto", "itself", "stranger", "self:int8", "self:skip"])
@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_drafts_never_change_the_search(checkpoint, kind, draft, gamma):
    llm, _ = pair(folder := checkpoint(kind))
    name = {"itself": folder, "stranger": checkpoint(kind, seed=1)}.get(draft, draft)
    options = {"max_tokens": 40, "min_tokens": 40, "beams": 3, "logprobs": 1}
    plain = llm.generate([5, 6, 7], **options)
    result = llm.generate([5, 6, 7], draft=name, gamma=gamma, **options)
    assert (result.token_ids, result.logprobs) == (plain.token_ids, plain.logprobs)
    assert (plain.stats.steps, len(plain.logprobs)) == (40, 40)
    if gamma != "auto" and draft in ("itself", "self:int8"):
        assert result.stats.steps <= 28
        assert 0 < result.stats.accepted < result.stats.drafted


@pytest.mark.parametrize("draft", ["stranger", "self:int4"])
@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_drafters_by_level_leaves_the_search_alone(checkpoint, monkeypatch, draft, seed):
    dice = random.Random(seed)

    def any_level(self, beams, width, tokens, budget, taken):
        if dice.random() < 0.2:
            return None
        if dice.random() < 0.7:
            return self._model_free_level(beams, width)
        yield from self._score(self._model, beams)
        drafted = self._next(beams, self._scored.__getitem__, width + 1)
        return Level("model", beams, drafted, MovingRatio(1, 1, 1))

    llm, _ = pair(checkpoint())
    options = {"max_tokens": 80, "beams": 2, "logit_bias": dict.fromkeys(range(4), 30)}
    plain = llm.generate([0, 1, 2, 3, 1], **options)
    monkeypatch.setattr(BeamDrafter, "_best_level", any_level)
    names = ["lookup", "recycle", checkpoint(seed=1) if draft == "stranger" else draft]
    result = llm.generate([0, 1, 2, 3, 1], draft=names, **options)
    assert result.token_ids == plain.token_ids
    assert result.stats.accepted


def test_beams_share_one_cache_and_prefill_once(llm, passes):
    llm.reset()
    llm.generate(list(range(100)), max_tokens=30, beams=4, draft="none")
    assert [len(segment.tokens) for _, (segment,) in passes] == [100, *[4] * 29]
    assert passes[-1][1][0].cache.length > 100


def test_a_stop_string_finishes_a_beam(llm):
    options = {"max_tokens": 20, "beams": 3, "logit_bias": dict.fromkeys(range(64, 68), 30)}
    stop = llm.generate([1], **options).text[5:7]
    result = llm.generate([1], stop=stop, length_penalty=5, **options)
    assert result.finish_reason == "stop"
    assert stop not in result.text
    assert len(result.token_ids) == len(result.text) + 2


def test_a_config_that_asks_for_beams_gets_them_unless_the_request_samples(configured, llm):
    asking = configured(num_beams=4, length_penalty=2.0)
    plain, beams = (llm.generate([1], max_tokens=12, beams=n).token_ids for n in (1, 4))
    assert asking.generate([1], max_tokens=12).token_ids == beams != plain
    assert asking.generate([1], max_tokens=12, beams=1).token_ids == plain
    sampled = {"max_tokens": 12, "temperature": 1, "seed": 0}
    assert asking.generate([1], **sampled).token_ids == llm.generate([1], **sampled).token_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beams": 0}, "from 1 to 64"),
        ({"beams": 2, "temperature": 0.5}, "no meaning with a temperature"),
        ({"beams": 2, "verify": "block"}, "no meaning with the rule block"),
        ({"length_penalty": 2}, "Set beams to 2"),
        ({"beams": 2, "early_stopping": 1}, "true, false or never"),
    ],
)
def test_settings_without_meaning_are_refused(llm, options, message):
    with pytest.raises(ForedraftError, match=message):
        llm.stream([1], **options)


@pytest.mark.parametrize(
    ("name", "draft", "prompt"),
    [
        ("openai-community/gpt2", "distilbert/distilgpt2", "The old lighthouse keeper"),
        ("google/flan-t5-small", "self:int8", "Translate to German: The train leaves at noon."),
    ],
)
def test_real_models_search_as_in_transformers(name, draft, prompt):
    ours, theirs = pair.__wrapped__(name)
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(prompt)
    expected = searched(theirs, tokens, 16, 4)
    assert ours.generate(prompt, max_tokens=16, beams=4).token_ids == expected
    assert ours.generate(prompt, max_tokens=16, beams=4, draft=draft, gamma=2).token_ids == expected
