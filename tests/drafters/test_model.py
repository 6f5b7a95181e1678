"""Draft models, through both ways of making a draft."""

import numpy as np
import pytest
from fakes import Clock, FakeModel, drafting, generate, hashed, plain, roofline
from hypothesis import given
from hypothesis import strategies as st

from foredraft.core.sampling import Sampling
from foredraft.drafters.lookup import Lookup
from foredraft.drafters.recycle import Recycle
from foredraft.verifiers import RULES

LOGITS, PROMPT = hashed(12, spread=4), [3, 1, 4]
SEEDED = Sampling(1.5, top_k=6, top_p=0.95, repetition_penalty=1.5, seed=2)


def pair(draft_logits=LOGITS, **options):
    target = FakeModel(LOGITS)
    return target, FakeModel(draft_logits, clock=target.clock, cost=roofline(0.001, 8), **options)


@pytest.mark.parametrize("prompt", [PROMPT, PROMPT * 200], ids=["short", "long"])
@pytest.mark.parametrize("rule", [rule() for rule in RULES.values() if rule.exact], ids=str)
@pytest.mark.parametrize("sampling", [Sampling(), SEEDED], ids=["greedy", "seeded"])
def test_a_copy_of_the_target_is_always_right_and_computes_each_token_once(sampling, rule, prompt):
    target, draft = pair()
    drafter = drafting([("draft", draft)], gamma=4)
    stats = generate(target, prompt, 41, drafter, sampling=sampling, rule=rule).stats
    assert (stats.steps, stats.drafted, stats.accepted) == (9, 32, 32)
    assert sum(draft.passes) <= len(prompt) + 41
    assert stats.drafters["draft"].seconds == pytest.approx(sum(map(draft.cost, draft.passes)))


@pytest.mark.parametrize("gamma", ["auto", 3])
def test_a_drafts_cache_stays_true_after_its_mistakes(gamma):
    target, draft = pair(lambda text: LOGITS(text) * (-1 if len(text) % 7 == 0 else 1))
    result = generate(target, PROMPT, 140, drafting([("draft", draft)], gamma=gamma))
    assert result.token_ids == plain(LOGITS, PROMPT, 140)
    assert result.stats.steps <= 45


@pytest.mark.parametrize("gamma", ["auto", 4])
@pytest.mark.parametrize("context", [2, 20])
def test_generation_goes_on_past_the_drafts_context(context, gamma):
    target, draft = pair(context=context)
    result = generate(target, PROMPT, 40, drafting([("draft", draft)], gamma=gamma))
    assert result.token_ids == plain(LOGITS, PROMPT, 40)
    assert (result.stats.accepted > 0) == (context > len(PROMPT))


def test_a_drafts_padding_tokens_are_never_drafted():
    target, draft = pair(lambda text: np.append(LOGITS(text), np.float32([99, 99])))
    stats = generate(target, PROMPT, 21, drafting([("draft", draft)], gamma=4, vocabulary=12)).stats
    assert stats.accepted == stats.drafted == 16


@pytest.mark.parametrize("gamma", ["auto", 3])
@pytest.mark.parametrize("damage", [np.nan, np.inf, -np.inf])
def test_a_damaged_draft_cannot_spoil_the_answer(damage, gamma):
    target, draft = pair(lambda text: np.full(12, damage, np.float32))
    result = generate(target, PROMPT, 20, drafting([("draft", draft)], gamma=gamma))
    assert result.token_ids == plain(LOGITS, PROMPT, 20)


@given(
    st.lists(st.tuples(st.floats(0, 2), st.sampled_from([12, 30, 99])), min_size=1, max_size=3),
    st.lists(st.sampled_from([Lookup, Recycle]), unique=True),
    st.booleans(),
    st.sampled_from(["auto", 1, 5]),
    st.sampled_from([Sampling(), SEEDED]),
)
def test_any_set_of_drafters_gives_the_tokens_of_plain_decoding(
    models, model_free, nested, gamma, sampling
):
    clock, drafts = Clock(), []
    for i, (blur, context) in enumerate(models):
        noise = hashed(12, seed=i + 1, spread=blur)
        logits = lambda text, noise=noise: LOGITS(text) + noise(text)  # noqa: E731
        drafts.append((f"draft {i}", FakeModel(logits, context, clock, roofline(0.02 / 5**i, 8))))
    levels = [[draft] for draft in drafts] if nested else [drafts]
    drafter = drafting(*levels[:-1], levels[-1] + model_free, gamma=gamma)
    result = generate(FakeModel(LOGITS, clock=clock), PROMPT, 30, drafter, sampling=sampling)
    assert result.token_ids == plain(LOGITS, PROMPT, 30, sampling)
