from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from foredraft.core.errors import ModelError
from foredraft.core.sampling import Sampler, Sampling, SeededDice

VOCABULARY = 40
TOKENS = st.lists(st.integers(0, VOCABULARY - 1), max_size=12)


def random_logits(seed):
    return np.random.default_rng(seed).normal(0, 2, VOCABULARY).astype(np.float32)


def by_transformers(sampling, logits, history):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        transformers.TemperatureLogitsWarper(sampling.temperature or 1.0),
        transformers.TopKLogitsWarper(sampling.top_k or VOCABULARY),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    scores = torch.tensor(logits, dtype=torch.float64)[None]
    for processor in processors:
        scores = processor(torch.tensor([history]), scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.5])
@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"top_k": 1},
        {"top_k": 7},
        {"top_k": 1000},
        {"top_p": 0.8},
        {"top_p": 1e-9},
        {"min_p": 0.1},
        {"min_p": 1.0},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.5},
        {"top_k": 12, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_distribution_is_that_of_transformers(temperature, filters):
    sampling, text, branch = Sampling(temperature, **filters), [3, 9, 9, 20, 31], [5, 3, 17]
    for seed in range(20):
        logits = random_logits(seed)
        ours = Sampler(sampling, text, VOCABULARY).distribution(logits, branch)
        theirs = by_transformers(sampling, logits, text + branch)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)


@given(st.lists(st.tuples(TOKENS, TOKENS), min_size=2, max_size=5))
def test_penalty_sees_the_growing_text_and_only_its_own_branch(visits):
    sampling, text, logits = Sampling(1.0, repetition_penalty=2.0), [0], random_logits(0)
    sampler = Sampler(sampling, text, VOCABULARY)
    for growth, branch in visits:
        text += growth
        expected = by_transformers(sampling, logits, text + branch)
        np.testing.assert_allclose(sampler.distribution(logits, branch), expected, rtol=1e-4)


def test_greedy_decoding_takes_the_best_penalised_token():
    sampler = Sampler(Sampling(repetition_penalty=2.0, top_k=2), [0], 3)
    logits = np.float32([3, 2, 1.6])
    assert (sampler.draw(logits, []), sampler.draw(logits, [1])) == (1, 2)
    assert sampler.distribution(logits, []).tolist() == [0, 1, 0]
    assert logits.tolist() == np.float32([3, 2, 1.6]).tolist()


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize("sampling", [Sampling(0.6), Sampling(2.0, top_k=5, min_p=0.3)], ids=str)
def test_samples_follow_the_distribution(sampling, varying):
    logits, draws = np.float32([1, 0.5, 0, -0.5, -2, -3]), 4000
    counts = np.zeros(6)
    for i in range(draws):
        seed, text = (i, [0]) if varying == "seed" else (0, [0] * i)
        counts[Sampler(replace(sampling, seed=seed), text, 6).draw(logits, [])] += 1
    p = Sampler(sampling, [0], 6).distribution(logits, [])
    assert np.all(np.abs(counts - draws * p) <= 4 * np.sqrt(draws * p * (1 - p)))


def test_noise_is_the_same_however_a_position_was_reached():
    sampling, text = Sampling(1.0, seed=5), [1, 2]
    sampler = Sampler(sampling, text, VOCABULARY)
    sampler.dice.chance(0.5)
    sampler.noise(7)
    early = sampler.noise(3).copy()
    text += [4, 4, 4]
    sampler.noise(1)
    assert np.array_equal(sampler.noise(0), early)
    assert np.array_equal(Sampler(sampling, [9] * 5, VOCABULARY).noise(0), early)


def test_noise_differs_by_seed_choice_and_position():
    keys = [(0, 0, 1), (1, 0, 1), (2**64 - 1, 0, 1), (0, 1, 1), (0, 0, 2), (1, 0, 0), (0, 1, 0)]
    noises = {
        Sampler(Sampling(1.0, seed=seed, choice=choice), [], 8).noise(depth).tobytes()
        for seed, choice, depth in keys
    }
    assert len(noises) == len(keys)


def test_a_smaller_vocabulary_shares_the_noise_of_its_tokens():
    sampler = Sampler(Sampling(1.0, repetition_penalty=1.2), [1, VOCABULARY - 1], VOCABULARY)
    logits = random_logits(0)
    assert np.array_equal(sampler.tilted(logits[:30], []), sampler.tilted(logits, [])[:30])
    assert sampler.distribution(logits[:30], [])[30:].tolist() == [0] * 10


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [1e-6, 1e-50, 5e-324])
def test_a_vanishing_temperature_is_greedy(temperature):
    sampler = Sampler(Sampling(temperature, top_p=0.9, min_p=0.1), [0], VOCABULARY)
    logits = random_logits(0)
    assert sampler.draw(logits, []) == logits.argmax()
    assert sampler.distribution(logits, [])[logits.argmax()] == 1


@pytest.mark.parametrize("damage", [np.nan, np.inf])
@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(1.0), Sampling(1.0, top_k=3, top_p=0.5, min_p=0.1)], ids=str
)
def test_scores_that_are_not_finite_are_reported(sampling, damage):
    sampler, logits = Sampler(sampling, [0], VOCABULARY), random_logits(0)
    logits[7] = damage
    for use in (sampler.draw, sampler.distribution):
        with pytest.raises(ModelError, match="not finite"):
            use(logits, [])


def test_the_random_numbers_are_unbiased_and_repeatable():
    def throws(seed):
        dice = SeededDice(Sampling(seed=seed))
        return [(dice.chance(0.2), dice.pick(np.array([3.0, 0, 1]))) for _ in range(2000)]

    chances, picks = np.array(throws(1)).T
    assert chances.mean() == pytest.approx(0.2, abs=0.03)
    assert np.bincount(picks) / 2000 == pytest.approx([0.75, 0, 0.25], abs=0.03)
    assert throws(1) == throws(1) != throws(2)
