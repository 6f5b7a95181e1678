"""What a model expected at each position of its answers to built-in prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

ORDER = 4  # Tokens of context.
WIDTH = 8  # Successors.

Sample = tuple[Sequence[int], Sequence[int], Sequence[float]]  # A row of each array below.


@dataclass(frozen=True)
class Samples:
    """Sorted by context, so that those whose contexts end alike are neighbours."""

    contexts: NDArray[np.int32]  # [sample, ORDER], the latest token first.
    successors: NDArray[np.int32]  # [sample, WIDTH]
    probabilities: NDArray[np.float16]  # [sample, WIDTH]
    prompts: int  # How many have been answered.

    @classmethod
    def none(cls) -> "Samples":
        successors = np.zeros((0, WIDTH), np.int32)
        return cls(np.zeros((0, ORDER), np.int32), successors, successors.astype(np.float16), 0)

    def __len__(self) -> int:
        return len(self.contexts)

    def extended(self, rows: Sequence[Sample], prompts: int) -> "Samples":
        known: list[NDArray[Any]] = [self.contexts, self.successors, self.probabilities]
        contexts, successors, probabilities = (
            np.concatenate(
                [old, np.array([row[i] for row in rows], old.dtype).reshape(-1, old.shape[1])]
            )
            for i, old in enumerate(known)
        )
        order = np.lexsort(contexts.T[::-1])
        return Samples(contexts[order], successors[order], probabilities[order], prompts)
