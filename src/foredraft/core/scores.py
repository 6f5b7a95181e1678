"""The few operations on logits that NumPy and a device's arrays implement differently.

Logits are NumPy arrays, or arrays on a device that index, compare and add as those do. A runtime
that returns the latter registers its own versions of these functions, and the scores never have to
leave the device.
"""

import math
from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft import _native
from foredraft.core.draft import Logits
from foredraft.core.results import Logprob

# The core sums probabilities in float32. Within these temperatures its sums are off by less than
# this share of the total, so a cut that is further from top-p is the one that float64 gives.
_MASS_ERROR, _COLDEST, _HOTTEST = 1e-5, 1e-6, 1e6
_FEW_SCORES = 2048  # NumPy sorts that many at once.
_MOST_RANKS = 128  # That the core finds faster than a partition.


@singledispatch
def copy(scores: Logits) -> Logits:
    return scores.copy()


@singledispatch
def on_host(scores: Logits) -> Logits:
    return scores


@singledispatch
def beside(scores: Logits, values: NDArray[Any]) -> NDArray[Any]:
    """The values, on the device of the scores."""
    return values


@singledispatch
def top_k(rows: Logits, k: int) -> tuple[list[list[int]], list[list[float]]]:
    """Each row's likeliest tokens, likeliest first, and their probabilities under its softmax."""
    tokens, probabilities = _native.top_k(np.ascontiguousarray(rows), min(k, rows.shape[1]))
    return tokens.tolist(), probabilities.tolist()


@singledispatch
def kth_largest(scores: Logits, k: int) -> float:
    if k <= _MOST_RANKS and len(scores) > _FEW_SCORES and is_native(scores):
        return float(scores[_native.top_k(scores[None], k)[0][0, -1]])
    return float(np.partition(scores, -k)[-k])


@singledispatch
def nucleus_floor(scores: Logits, mass: float, temperature: float) -> float:
    """The lowest score among the fewest tokens that hold this share of the probability."""
    if len(scores) > _FEW_SCORES and is_native(scores) and _COLDEST < temperature < _HOTTEST:
        floor = _floor_among_likeliest(scores, mass, temperature)
        if floor is not None:
            return floor
    ranked, totals = _ranked(scores, temperature)
    return float(ranked[min(int(np.searchsorted(totals, mass * totals[-1])), len(ranked) - 1)])


def _floor_among_likeliest(scores: Logits, mass: float, temperature: float) -> float | None:
    """None if rounding might decide it."""
    if not (math.isfinite(peak := float(scores.max())) and mass < 1):
        return None
    total, _ = _native.masses(scores, peak, 1 / temperature, peak)
    # All the tokens under this score together hold less than the nucleus leaves out.
    least = peak + temperature * math.log((1 - mass) * total / len(scores))
    ranked, totals = _ranked(scores[scores >= least], temperature)
    low, high = np.searchsorted(totals, np.add(mass, [-_MASS_ERROR, _MASS_ERROR]) * total)
    return float(ranked[low]) if high < len(ranked) and ranked[low] == ranked[high] else None


def _ranked(scores: Logits, temperature: float) -> tuple[Logits, NDArray[np.float64]]:
    """In descending order, with the running sum of their odds against the first."""
    ranked = np.sort(scores)[::-1]
    with np.errstate(over="ignore", invalid="ignore"):
        return ranked, np.cumsum(np.exp((ranked.astype(np.float64) - ranked[0]) / temperature))


def is_native(scores: Logits) -> bool:
    """Whether the core can read this row as it is."""
    if not isinstance(scores, np.ndarray) or scores.dtype != np.float32:
        return False
    return scores.flags.c_contiguous and scores.flags.aligned


def noisy_best(
    scores: Logits, noise: Logits, floor: float, mass: float, temperature: float
) -> int | None:
    """The arg-max of scores + noise, over the nucleus of this mass and the scores from `floor` up.

    It sorts nothing. The best token is in the nucleus if the likelier ones hold less than the mass,
    and otherwise only those are left to search. None if rounding might decide, or if the best sum
    is not finite. The scores must be `is_native`.
    """
    peak = scores[_native.best_from(scores, None, -math.inf)] if mass < 1 else 0
    while (token := _native.best_from(scores, noise, floor)) >= 0:
        if not math.isfinite((score := scores[token]) + noise[token]):
            break
        if mass >= 1 or score == peak:
            return token
        if not _COLDEST < temperature < _HOTTEST:
            break
        total, likelier = _native.masses(scores, float(peak), 1 / temperature, float(score))
        if abs(likelier / total - mass) <= _MASS_ERROR:
            break
        if likelier < mass * total:
            return token
        floor = float(np.nextafter(score, peak))
    return None


def log_softmax(scores: Logits) -> Logits:
    """Of one row, on the host."""
    shifted = on_host(scores) - float(scores.max())
    normalized: Logits = shifted - np.log(np.exp(shifted).sum())
    return normalized


def logprob_of(logits: Logits, token: int, alternatives: int) -> Logprob:
    scores = log_softmax(logits)
    best = top_k(scores[None], alternatives)[0][0] if alternatives else []
    return Logprob(float(scores[token]), [(other, float(scores[other])) for other in best])


def altered(rows: Logits, replacements: Sequence[Logits]) -> Logits:
    """An array like `rows` that holds the replacements."""
    rows = copy(rows)
    for index, row in enumerate(replacements):
        rows[index] = row
    return rows
