"""The Cache contract for any runtime that keeps a token's state in a numbered slot."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import pairwise

from foredraft.core.contracts import Segment


class SlotCache(ABC):
    """The text fills the first slots, and pending node n waits in slot `length + n`."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.pending_tokens: list[int] = []
        self.pending_parents: list[int] = []

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def pending(self) -> int:
        return len(self.pending_tokens)

    def add(self, segment: Segment) -> None:
        """Record the nodes that a pass has computed."""
        self.pending_tokens.extend(segment.tokens)
        self.pending_parents.extend(segment.parents)

    def commit(self, path: Iterable[int], keep: Sequence[int] = ()) -> None:
        nodes = [-1, *path]
        for parent, node in pairwise(nodes):
            if not 0 <= node < self.pending or self.pending_parents[node] != parent:
                raise ValueError("Only a pending branch from the committed text can be committed.")
        index = {node: i for i, node in enumerate([nodes[-1], *keep], start=-1)}
        for before, node in pairwise([nodes[-1], *keep]):
            if not before < node < self.pending or self.pending_parents[node] not in index:
                raise ValueError("Kept nodes must ascend, and hang from the committed branch.")
        self._gather(self.length, [self.length + node for node in (*nodes[1:], *keep)])
        self.tokens += [self.pending_tokens[node] for node in nodes[1:]]
        self.pending_tokens = [self.pending_tokens[node] for node in keep]
        self.pending_parents = [index[self.pending_parents[node]] for node in keep]

    def truncate(self, length: int) -> None:
        self.pending_tokens, self.pending_parents = [], []
        del self.tokens[max(length, 0) :]
        self._release(self.length)

    @abstractmethod
    def _gather(self, first: int, slots: list[int]) -> None:
        """Copy these ascending slots to those from `first` on. Later slots are then free."""

    @abstractmethod
    def _release(self, first: int) -> None:
        """The slots from `first` on are free."""
