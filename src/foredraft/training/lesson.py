"""A text to train on, with what the target expects at each of its positions."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

KEPT = 64  # Tokens of each distribution. The others count as one.


@dataclass(frozen=True)
class Lesson:
    answer: NDArray[np.int32]  # [positions]
    tokens: NDArray[np.int32]  # [positions, KEPT]: the target's likeliest, before answer[position].
    probabilities: NDArray[np.float32]  # [positions, KEPT]


@dataclass(frozen=True)
class Terms:
    """What the target asks of an answer that the draft writes."""

    most: int
    ends: frozenset[int]
    vocabulary: int
    temperature: float
    seed: int
