"""Requests ask for draft passes, and the engine runs one for all of them."""

import numpy as np
import pytest
from fakes import FakeModel, drafting, engine_for, generate, hashed, plain, roofline, start
from hypothesis import given
from hypothesis import strategies as st

from foredraft.core.sampling import Sampling
from foredraft.drafters.lookup import Lookup
from foredraft.drafters.vocabulary import DraftVocabulary
from foredraft.verifiers import RULES

LOGITS, NOISE = hashed(12, spread=4), hashed(12, seed=1, spread=1)


def blurred(text):
    return LOGITS(text) + NOISE(text)


def models(draft_logits=LOGITS, kind=FakeModel):
    target = FakeModel(LOGITS, cost=roofline(0.1, 64))
    return target, kind(draft_logits, clock=target.clock, cost=roofline(0.001, 64))


def run(engine, sequences):
    """The errors, by sequence."""
    errors = {}
    while running := [s for s in sequences if s.answer.result is None and s not in errors]:
        engine.step(running, failed=errors.__setitem__)
    return errors


@pytest.mark.parametrize("gamma", [3, "auto"])
def test_five_requests_take_about_as_many_draft_passes_as_one(gamma):
    def draft_passes(requests):
        target, draft = models()
        engine, drafter = engine_for(target), drafting([("draft", draft)], gamma=gamma)
        run(engine, [start(engine, [3, first], 41, drafter) for first in range(requests)])
        return len(draft.passes)

    assert draft_passes(5) <= (1 if gamma == 3 else 1.5) * draft_passes(1)


def test_requests_share_the_time_of_a_draft_pass():
    target, draft = models()
    engine, drafter = engine_for(target), drafting([("draft", draft)], gamma=3)
    run(engine, sequences := [start(engine, [first], 21, drafter) for first in range(4)])
    seconds = [each.answer.result.stats.drafters["draft"].seconds for each in sequences]
    assert seconds == pytest.approx([sum(map(draft.cost, draft.passes)) / 4] * 4)


@given(
    st.lists(
        st.tuples(st.integers(1, 30), st.integers(1, 20), st.sampled_from(["auto", 1, 4])),
        min_size=2,
        max_size=5,
    ),
    st.sampled_from([0, 1.0]),
)
def test_any_batch_gives_the_tokens_of_plain_decoding(requests, temperature):
    target, draft = models(blurred)
    tiny = FakeModel(NOISE, clock=target.clock, cost=roofline(0.0001, 64))
    engine, sequences, expected = engine_for(target), [], []
    for seed, (length, count, gamma) in enumerate(requests):
        prompt, sampling = [seed] * length, Sampling(temperature, seed=seed)
        levels = [[Lookup, ("draft", draft)], [("tiny", tiny)]][: 1 + seed % 2]
        drafter = drafting(*levels, gamma=gamma)
        sequences.append(start(engine, prompt, count, drafter, sampling=sampling))
        expected.append(plain(LOGITS, prompt, count, sampling))
    assert not run(engine, sequences)
    assert [each.answer.result.token_ids for each in sequences] == expected


def test_a_request_whose_draft_pass_raises_fails_alone():
    def picky(text):
        if text[0] == 2 and len(text) > 10:
            raise MemoryError
        return LOGITS(text)

    target, draft = models(picky)
    engine, drafter = engine_for(target), drafting([("draft", draft)], gamma=3)
    sequences = [start(engine, [first], 21, drafter) for first in range(4)]
    assert list(run(engine, sequences)) == [sequences[2]]
    for first in (0, 1, 3):
        result = sequences[first].answer.result
        assert result.token_ids == plain(LOGITS, [first], 21)
        assert result.stats.accepted == result.stats.drafted == 15  # Its KV cache is unharmed.


class Trimming(FakeModel):
    """Each token id is a group of the draft vocabulary."""

    def forward(self, segments, groups=()):
        logits = super().forward(segments)
        if groups:
            logits[:, np.isin(np.arange(self.vocabulary), groups, invert=True)] = -np.inf
        return logits


def test_a_seeded_answer_under_rejection_sampling_ignores_other_requests(monkeypatch):
    def only_the_prompt(self, model, tokens):
        self.groups = sorted(set(tokens))

    monkeypatch.setattr(DraftVocabulary, "__init__", only_the_prompt)
    monkeypatch.setattr(DraftVocabulary, "add", lambda self, tokens: None)
    target, draft = models(blurred, Trimming)
    drafter, prompts = drafting([("draft", draft)], gamma=3), [[0, 1, 2], [3, 4, 5, 6, 7, 8]]
    options = {"sampling": Sampling(2.0, seed=5), "rule": RULES["rejection"]()}
    alone = [generate(target, prompt, 40, drafter, **options).token_ids for prompt in prompts]
    engine = engine_for(target)
    run(engine, sequences := [start(engine, prompt, 40, drafter, **options) for prompt in prompts])
    assert [each.answer.result.token_ids for each in sequences] == alone
