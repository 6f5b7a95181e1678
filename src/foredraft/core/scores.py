"""The few operations on logits that NumPy and a device's arrays implement differently.

Logits are NumPy arrays, or arrays on a device that index, compare and add as those do. A runtime
that returns the latter registers its own versions of these functions, and the scores never have to
leave the device.
"""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft import _native
from foredraft.core.draft import Logits
from foredraft.core.results import Logprob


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
    return float(np.partition(scores, -k)[-k])


@singledispatch
def nucleus_floor(scores: Logits, mass: float, temperature: float) -> float:
    """The lowest score among the fewest tokens that hold this share of the probability."""
    ranked = np.sort(scores)[::-1]
    with np.errstate(over="ignore", invalid="ignore"):
        total = np.cumsum(np.exp((ranked.astype(np.float64) - ranked[0]) / temperature))
    return float(ranked[min(int(np.searchsorted(total, mass * total[-1])), len(ranked) - 1)])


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
