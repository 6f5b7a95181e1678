"""The shortcuts for large vocabularies give what sorting and summing in float64 give."""

import math
import os
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from foredraft.core import noise, scores
from foredraft.core.errors import ModelError
from foredraft.core.sampling import Sampler, Sampling

VOCABULARY = 33_001


def logits_of(seed, spread=3):
    """With ties, and with tokens that are ruled out."""
    logits = (np.random.default_rng(seed).standard_normal(VOCABULARY) * spread).astype(np.float32)
    logits[::7] = logits[::7].round()
    logits[::11] = -np.inf
    return logits


def released_noise(sampling, position):
    key = np.random.SeedSequence(sampling.seed, spawn_key=(0, sampling.choice, position))
    draws = np.random.Generator(np.random.PCG64(key)).standard_exponential(VOCABULARY)
    gumbel = -np.log(np.maximum(draws.astype(np.float32), np.float32(1e-30)))
    return gumbel * np.float32(sampling.temperature)


def running_mass(logits, sampling):
    ranked = np.sort(logits)[::-1]
    ranked = ranked[ranked >= ranked[sampling.top_k - 1]]
    return ranked, np.cumsum(np.exp((ranked.astype(float) - ranked[0]) / sampling.temperature))


def filtered_by_sorting(logits, sampling):
    ranked, totals = running_mass(logits, sampling)
    floor = ranked[np.searchsorted(totals, sampling.top_p * totals[-1])]
    if sampling.min_p:
        floor = max(floor, ranked[0] + sampling.temperature * math.log(sampling.min_p))
    return np.where(logits < floor, np.float32(-np.inf), logits)


def check(logits, sampling):
    sampler, expected = Sampler(sampling, [1], VOCABULARY), filtered_by_sorting(logits, sampling)
    assert sampler.draw(logits, []) == (expected + released_noise(sampling, 1)).argmax()
    if sampling.top_p < 1:
        assert np.array_equal(sampler.filtered(logits, []), expected)


@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"top_p": 0.95},
        {"top_p": 0.3},
        {"top_p": 1e-9},
        {"top_p": 0.6, "min_p": 0.05},
        {"top_k": 3},
        {"top_k": 40, "top_p": 0.5},
        {"top_k": 5000, "top_p": 0.5},
    ],
    ids=str,
)
def test_filters_and_samples_are_those_of_a_full_sort(filters):
    for seed, temperature in enumerate([0.3, 0.8, 1.0, 2.0, 1e-8, 1e8]):
        check(logits_of(seed, 1 + seed), Sampling(temperature, seed=seed, **filters))


@pytest.mark.parametrize("seed", range(4))
def test_top_p_within_rounding_of_the_sample_is_decided_in_float64(seed):
    logits, unfiltered = logits_of(seed), Sampling(1.0, seed=seed)
    ranked, totals = running_mass(logits, unfiltered)
    likelier = (ranked > logits[Sampler(unfiltered, [1], VOCABULARY).draw(logits, [])]).sum()
    for nudge in -1e-12, 1e-12:
        top_p = totals[max(likelier - 1, 0)] / totals[-1] + nudge
        check(logits, Sampling(1.0, top_p=top_p, seed=seed))


def test_top_p_sorts_nothing_for_a_sample_and_little_for_a_filter(monkeypatch):
    sorted_sizes, sort = [], np.sort
    monkeypatch.setattr(np, "sort", lambda values: sorted_sizes.append(len(values)) or sort(values))
    Sampler(Sampling(0.8, top_p=0.5), [], VOCABULARY).draw(logits_of(0), [])
    assert not sorted_sizes
    scores.nucleus_floor(logits_of(0), 0.5, 0.8)
    assert max(sorted_sizes) < VOCABULARY / 10


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.5}, {"top_k": 5}, {"min_p": 0.1}], ids=str)
@pytest.mark.parametrize(
    ("where", "value"), [(20_000, np.nan), (VOCABULARY - 1, np.inf), (slice(None), -np.inf)]
)
def test_scores_that_are_not_finite_are_refused(filters, where, value):
    logits = logits_of(0)
    logits[where] = value
    with pytest.raises(ModelError, match="not finite"):
        Sampler(Sampling(0.8, **filters), [], VOCABULARY).draw(logits, [])


def test_prefetched_noise_is_the_released_noise_and_comes_from_another_thread(monkeypatch):
    sampling, threads, log = Sampling(0.7, seed=5, choice=1), [], np.log
    expected = [released_noise(sampling, position) for position in (2, 3)]

    def recording(*values, **options):
        threads.append(threading.current_thread())
        return log(*values, **options)

    monkeypatch.setattr(np, "log", recording)
    sampler = Sampler(sampling, [1, 2], VOCABULARY)
    sampler.prefetch_noise(2)
    noise._thread(os.getpid()).submit(int).result()
    assert np.array_equal([sampler.noise(0), sampler.noise(1)], expected)
    assert len(threads) == 2
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("state", ["queued", "stuck", "refused"])
def test_noise_does_not_depend_on_the_thread(monkeypatch, state):
    def submit(*_):
        if state == "refused":
            raise RuntimeError("can't start new thread")
        future = Future()
        if state == "stuck":
            future.set_running_or_notify_cancel()
        return future

    monkeypatch.setattr(noise, "_thread", lambda process: SimpleNamespace(submit=submit))
    sampler = Sampler(Sampling(0.7), [], VOCABULARY)
    sampler.prefetch_noise(1)
    assert np.array_equal(sampler.noise(0), released_noise(sampler.sampling, 0))
