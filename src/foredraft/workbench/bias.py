"""Tests whether tokens were sampled from the distributions that they should have been.

Each token has a distribution of its own, so tokens cannot be counted against a fixed table. Instead
a set of tokens is named at each position, from the text before it alone, and the number of hits is
compared with the sum of the sets' probabilities. A faulty verification rule accepts too many draft
tokens, so its excess falls on the set where the draft model's probability exceeds the target's.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from foredraft.core.draft import Distribution

FALSE_ALARMS, POWER = 0.001, 0.9

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Count:
    tokens: str  # Which were counted.
    observed: int
    expected: float
    p_value: float


@dataclass(frozen=True)
class BiasResult:
    samples: int
    p_value: float  # Of all the tests together, by Bonferroni's bound.
    biased: bool
    false_alarms: float
    power: float
    detectable_shift: float  # The share of the tokens whose move into a set is caught that often.
    counts: list[Count]
    rank_p_value: float


class BiasTest:
    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._ranks: list[float] = []
        self._probabilities: dict[str, list[float]] = {}
        self._hits: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._ranks)

    def add(self, token: int, p: Distribution, suspects: Mapping[str, Mask]) -> None:
        # Uniform if it came from p: the mass before it, likeliest first, and part of its own.
        before = p[p > p[token]].sum() + p[:token][p[:token] == p[token]].sum()
        self._ranks.append(before + self._random.random() * p[token])
        for name, mask in {"the target's likeliest": p == p.max(), **suspects}.items():
            self._probabilities.setdefault(name, []).append(min(float(p[mask].sum()), 1.0))
            self._hits[name] = self._hits.get(name, 0) + bool(mask[token])

    def result(self) -> BiasResult:
        pmfs = {name: _hit_distribution(chances) for name, chances in self._probabilities.items()}
        counts = [
            Count(name, hits, sum(self._probabilities[name]), float(_p_values(pmfs[name])[hits]))
            for name, hits in self._hits.items()
        ]
        by_rank = float(stats.kstest(self._ranks, "uniform").pvalue)
        tests = len(counts) + 1
        p_value = min(tests * min(by_rank, *(count.p_value for count in counts)), 1.0)
        shift = max(_detectable(pmf, FALSE_ALARMS / tests) for pmf in pmfs.values())
        biased = p_value < FALSE_ALARMS
        return BiasResult(len(self), p_value, biased, FALSE_ALARMS, POWER, shift, counts, by_rank)


def _hit_distribution(chances: list[float]) -> Distribution:
    """The Poisson binomial, which holds for near-certain tokens too."""
    pmf: Distribution = np.ones(1)
    for chance in chances:
        pmf = np.convolve(pmf, [1 - chance, chance])
    return pmf


def _p_values(pmf: Distribution) -> Distribution:
    """Two-sided, for each number of hits."""
    tails: Distribution = np.minimum(pmf.cumsum(), pmf[::-1].cumsum()[::-1])
    return (2 * tails).clip(max=1)


def _detectable(pmf: Distribution, level: float) -> float:
    """Moved tokens add at most their number to the variance, which can never pass n / 4."""
    hits, samples = np.arange(len(pmf)), len(pmf) - 1
    errors = hits - hits @ pmf
    variance = float(errors**2 @ pmf)
    bar = moved = float(np.abs(errors[_p_values(pmf) >= level]).max()) + 1
    for _ in range(8):
        moved = bar + stats.norm.ppf(POWER) * math.sqrt(min(variance + moved, samples / 4))
    return min(float(moved) / samples, 1.0)
