import numpy as np
import pytest
from fakes import (
    FakeModel,
    chain_of,
    engine_for,
    finish,
    generate,
    hashed,
    knowing,
    plain,
    scripted,
    start,
)
from hypothesis import given
from hypothesis import strategies as st

from foredraft.core.contracts import PREFILL_CHUNK
from foredraft.core.draft import ROOT, Draft, Guess
from foredraft.core.sampling import Sampling
from foredraft.verifiers import RULES

PROMPT = [1, 2, 0]
LOGITS = hashed(16)
SAMPLINGS = {
    "greedy": Sampling(),
    "penalised": Sampling(repetition_penalty=3.0),
    "seeded": Sampling(0.9, top_k=8, top_p=0.9, min_p=0.02, repetition_penalty=1.4, seed=7),
}


@st.composite
def trees(draw):
    size = draw(st.integers(0, 14))
    return Draft(
        [Guess(draw(st.integers(0, 2)), draw(st.integers(ROOT, n - 1))) for n in range(size)]
    )


def finish_checking_the_cache(engine, request):
    engine.step([request])
    while request.answer.result is None:
        assert (request.cache.tokens, request.cache.pending) == (request.text[:-1], 0)
        engine.step([request])
    return request.answer.result


@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
@pytest.mark.parametrize(("right", "steps"), [(0, 61), (1, 31), (3, 16), (None, 13)])
def test_a_rejection_anywhere_leaves_tokens_and_cache_as_in_plain_decoding(sampling, right, steps):
    expected, engine = plain(LOGITS, PROMPT, 61, sampling), engine_for(FakeModel(LOGITS))
    drafter = knowing(PROMPT + expected, 4, right, vocabulary=16)
    result = finish_checking_the_cache(
        engine, start(engine, PROMPT, 61, drafter, sampling=sampling)
    )
    assert result.token_ids == expected
    assert result.stats.steps == len(engine.model.passes) == steps


@pytest.mark.parametrize("right", [0, 2, None])
def test_greedy_rejection_sampling_is_plain_decoding(right):
    expected, engine = plain(LOGITS, PROMPT, 40), engine_for(FakeModel(LOGITS))
    drafter = knowing(PROMPT + expected, 4, right, vocabulary=16)
    request = start(engine, PROMPT, 40, drafter, rule=RULES["rejection"]())
    assert finish_checking_the_cache(engine, request).token_ids == expected


@given(st.lists(trees(), min_size=1, max_size=4), st.integers(1, 25), st.integers(0, 5))
def test_any_trees_give_the_tokens_of_plain_decoding(drafts, count, seed):
    logits, sampling = hashed(3, spread=1), Sampling(seed / 3, repetition_penalty=1.2, seed=seed)
    engine = engine_for(FakeModel(logits, context=len(PROMPT) + count))
    drafter = scripted(lambda text: drafts[len(text) % len(drafts)])
    result = finish_checking_the_cache(
        engine, start(engine, PROMPT, count, drafter, sampling=sampling)
    )
    assert result.token_ids == plain(logits, PROMPT, count, sampling)
    stats = result.stats
    assert stats.accepted + stats.steps == count
    assert all(
        0 <= r <= 1 for r in (stats.acceptance_rate, stats.alpha, *stats.acceptance_by_depth)
    )


@pytest.mark.parametrize("lead", [0, 1])
def test_a_draft_token_does_not_win_a_tie_or_a_near_tie(lead):
    row = np.float32([0, 1, np.nextafter(np.float32(1), np.float32(1 + lead))])
    drafter = scripted(lambda text: chain_of([2 - lead] * 3))
    assert generate(FakeModel(lambda text: row), PROMPT, 9, drafter).token_ids == [1 + lead] * 9


def test_requests_that_share_passes_keep_their_own_tokens():
    engine, running, expected = engine_for(FakeModel(LOGITS)), [], []
    for seed, length in enumerate([3, 2 * PREFILL_CHUNK + 5, 1, PREFILL_CHUNK, 40]):
        prompt, sampling = [seed] * length, Sampling(1.0, seed=seed)
        expected.append(plain(LOGITS, prompt, 20 + seed, sampling))
        drafter = knowing(prompt + expected[-1], 3, seed, vocabulary=16) if seed else None
        running.append(start(engine, prompt, 20 + seed, drafter, sampling=sampling))
    while unfinished := [request for request in running if request.answer.result is None]:
        engine.step(unfinished)
    assert [request.answer.result.token_ids for request in running] == expected
    assert len(engine.model.passes) == 20


@pytest.mark.parametrize("length", [PREFILL_CHUNK, PREFILL_CHUNK + 1, 3 * PREFILL_CHUNK - 1])
def test_a_long_prompt_is_prefilled_once_in_bounded_passes(length):
    model, prompt = FakeModel(LOGITS), [i % 16 for i in range(length)]
    result = generate(model, prompt, 3)
    assert (result.token_ids, result.stats.steps) == (plain(LOGITS, prompt, 3), 3)
    assert (max(model.passes), sum(model.passes)) == (PREFILL_CHUNK, length + 2)


def test_drafting_never_delays_the_first_token():
    engine = engine_for(FakeModel(LOGITS))
    request = start(engine, PROMPT, 9, scripted(lambda text: pytest.fail("asked too early")))
    engine.step([request])
    assert len(request.answer.pieces) == 1


def test_drafts_shrink_at_the_end_of_the_context():
    expected, engine = plain(LOGITS, PROMPT, 17), engine_for(FakeModel(LOGITS, context=20))
    drafter = knowing(PROMPT + expected, 200, 9, vocabulary=16)
    result = finish(engine, start(engine, PROMPT, 1000, drafter))
    assert (result.token_ids, result.finish_reason) == (expected, "length")
    assert engine.model.passes == [3, 16, 6]
