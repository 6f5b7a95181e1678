"""Soft targets: an answer, with the target's top-k distribution at each of its positions."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

TOP_K = 64  # Tokens kept of each distribution. The rest are merged into one.


@dataclass(frozen=True)
class SoftTargets:
    answer: NDArray[np.int32]  # [positions]
    tokens: NDArray[np.int32]  # [positions, TOP_K]: the top tokens before answer[position].
    probabilities: NDArray[np.float32]  # [positions, TOP_K]


@dataclass(frozen=True)
class SamplingParams:
    """How the student generates its own training text: as the target would."""

    max_tokens: int
    end_tokens: frozenset[int]
    vocabulary: int
    temperature: float
    seed: int
