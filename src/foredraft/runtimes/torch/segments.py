"""A segment that has been checked, with each node's position in its text."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from foredraft.core.contracts import HiddenStates, Model, Segment
from foredraft.runtimes.slots import SlotCache

CacheT = TypeVar("CacheT", bound=SlotCache)


@dataclass(frozen=True, eq=False)
class CheckedSegment(Generic[CacheT]):
    cache: CacheT
    tokens: list[int]
    outputs: int
    parents: list[int]  # Of all the pending nodes, these being the last.
    positions: list[int]  # Likewise.
    features: HiddenStates | None = None  # [tokens, width], for a draft head.

    @property
    def is_chain(self) -> bool:
        return self.parents == list(range(-1, len(self.parents) - 1))

    def ancestry(self) -> NDArray[np.bool_]:
        """[tokens, pending nodes]: whether a token descends from a node, or is that node."""
        ancestors = np.eye(len(self.parents), dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent >= 0:
                ancestors[node] |= ancestors[parent]
        return ancestors[-len(self.tokens) :]


def checked(segment: Segment, kind: type[CacheT], model: Model) -> CheckedSegment[CacheT]:
    """On a GPU, an index out of range would make the device unusable for the whole process."""
    cache, tokens = segment.cache, [int(token) for token in segment.tokens]
    assert isinstance(cache, kind)
    if len(segment.parents) != len(tokens):
        raise ValueError("A segment needs one parent for each token.")
    if not 0 <= segment.outputs <= len(tokens):
        raise ValueError("A segment cannot have more outputs than tokens.")
    if not all(0 <= token < model.vocabulary for token in tokens):
        raise ValueError("A token lies outside the vocabulary.")
    parents = [int(parent) for parent in (*cache.pending_parents, *segment.parents)]
    positions: list[int] = []
    for node, parent in enumerate(parents):
        if not -1 <= parent < node:
            raise ValueError("A parent must come before its children.")
        positions.append(cache.length if parent < 0 else positions[parent] + 1)
    if max(positions, default=0) >= model.context:
        raise ValueError("A token lies past the end of the context.")
    member = CheckedSegment(cache, tokens, segment.outputs, parents, positions)
    if model.shape != "tree" and not member.is_chain:
        raise ValueError("This model verifies one chain of tokens, and not a tree.")
    return member
