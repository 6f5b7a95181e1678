"""The Model and Cache contracts over the C++ core."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from foredraft import _native
from foredraft.core.contracts import Segment
from foredraft.core.draft import Logits
from foredraft.core.machine import require_memory

_SPARE_SLOTS = 1024  # Kept when a cache shrinks, since fresh memory is slow to touch.
_CHECKED_GROWTH = 1 << 24  # Bytes. Less is not worth asking the system about.


class NativeCache:
    def __init__(self, slots: _native.Cache) -> None:
        self.tokens: list[int] = []
        self.slots = slots
        self.pending_tokens: list[int] = []
        self.pending_parents: list[int] = []

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def pending(self) -> int:
        return len(self.pending_tokens)

    def commit(self, path: Iterable[int]) -> None:
        nodes = list(path)
        for parent, node in pairwise([-1, *nodes]):
            if not 0 <= node < self.pending or self.pending_parents[node] != parent:
                raise ValueError("Only a pending branch from the committed text can be committed.")
        tokens = [self.pending_tokens[node] for node in nodes]
        self.pending_tokens, self.pending_parents = [], []
        self.slots.gather(self.length, [self.length + node for node in nodes])
        self.tokens += tokens

    def truncate(self, length: int) -> None:
        self.pending_tokens, self.pending_parents = [], []
        del self.tokens[max(length, 0) :]
        self.slots.release_after(self.length + _SPARE_SLOTS)


class NativeModel:
    def __init__(
        self,
        program: _native.Program,
        cache_format: _native.Format,
        vocabulary: int,
        context: int,
        weight_bytes: int,
    ) -> None:
        self.vocabulary = vocabulary
        self.context = context
        self.weight_bytes = weight_bytes
        self._program = program
        self._cache_format = cache_format

    def open(self) -> NativeCache:
        return NativeCache(self._program.new_cache(self._cache_format))

    def forward(self, segments: Sequence[Segment], groups: Sequence[int] = ()) -> Logits:
        caches, fields = [], []
        for segment in segments:
            cache = segment.cache
            assert isinstance(cache, NativeCache)
            if len(segment.parents) != len(segment.tokens):
                raise ValueError("A segment needs one parent for each token.")
            parents = [*cache.pending_parents, *segment.parents]
            _check_growth(cache.slots, cache.length + len(parents))
            caches.append(cache)
            fields.append((cache.slots, cache.length, parents, segment.tokens, segment.outputs))
        logits = self._program.forward(fields, groups)
        for cache, segment in zip(caches, segments, strict=True):
            cache.pending_tokens.extend(segment.tokens)
            cache.pending_parents.extend(segment.parents)
        return logits


def _check_growth(cache: _native.Cache, slots: int) -> None:
    growth = -((cache.capacity - slots) // _native.PAGE_SLOTS) * cache.page_bytes
    if growth >= _CHECKED_GROWTH:
        require_memory(
            growth,
            f"Growing the cache to {slots:,} tokens",
            "Use a shorter text, int8 or int4 weights, or a smaller model.",
        )
