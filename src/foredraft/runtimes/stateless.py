"""The Model contract for any function from whole texts to logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from foredraft.core.contracts import EncoderInput, Segment, Shape
from foredraft.core.draft import Logits
from foredraft.runtimes.slots import SlotCache


class TokenCache(SlotCache):
    """It holds nothing but the tokens."""

    def text_at(self, node: int) -> list[int]:
        branch = []
        while node != -1:
            branch.append(self.pending_tokens[node])
            node = self.pending_parents[node]
        return self.tokens + branch[::-1]

    def _gather(self, first: int, slots: list[int]) -> None:
        pass

    def _release(self, first: int) -> None:
        pass


@dataclass(eq=False)
class Stateless:
    logits: Callable[[list[list[int]]], ArrayLike]  # A row for each text.
    vocabulary: int
    context: int = 1 << 20
    weight_bytes: int = 1  # Only its ratio to the target's counts, as a first estimate of cost.
    shape: Shape = "tree"

    def open(self, source: EncoderInput | None = None) -> TokenCache:
        return TokenCache()

    def forward(self, segments: Sequence[Segment], groups: Sequence[int] = ()) -> Logits:
        texts: list[list[int]] = []
        for segment in segments:
            cache = segment.cache
            assert isinstance(cache, TokenCache)
            cache.add(segment)
            texts += map(cache.text_at, range(cache.pending - segment.outputs, cache.pending))
        rows = self.logits(texts) if texts else ()
        return np.asarray(rows, np.float32).reshape(len(texts), self.vocabulary)
