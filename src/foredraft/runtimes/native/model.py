"""The Model and Cache contracts over the C++ core."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from foredraft import _native
from foredraft.core.contracts import EncoderInput, Segment, Shape
from foredraft.core.draft import Logits
from foredraft.core.machine import require_memory
from foredraft.core.pausing import Sliced, completed
from foredraft.runtimes.native.encoder import NativeEncoder, Rows, whole
from foredraft.runtimes.native.graph import Sublayer
from foredraft.runtimes.slots import SlotCache

_SPARE_SLOTS = 1024  # Kept when a cache shrinks, since fresh memory is slow to touch.
_CHECKED_GROWTH = 1 << 24  # Bytes. Less is not worth asking the system about.


class NativeCache(SlotCache):
    def __init__(self, slots: _native.Cache) -> None:
        super().__init__()
        self.slots = slots

    @property
    def bytes(self) -> int:
        return self.slots.bytes

    def prefix(self, length: int) -> Self:
        """A cache of its own on the same source, with that much of the text and nothing pending."""
        tokens = self.tokens[: max(length, 0)]
        _check_growth(self.slots, len(tokens), held=0)
        copy = type(self)(self.slots.prefix(len(tokens)))
        copy.tokens = tokens
        return copy

    def _gather(self, first: int, sources: list[int]) -> None:
        self.slots.gather(first, sources)

    def _release(self, first: int) -> None:
        self.slots.release_after(first + _SPARE_SLOTS)


@dataclass(frozen=True)
class Reader:
    """What an encoder-decoder has before its decoder."""

    encoder: NativeEncoder
    bridge: _native.Program

    def attach(
        self, rows: Rows, cache: _native.Cache, cache_format: _native.Format
    ) -> Sliced[_native.Cache]:
        memory = self.bridge.new_cache(cache_format)
        _check_growth(memory, len(rows), held=0)
        yield from whole(self.bridge, memory, [0] * len(rows), rows)
        cache.recall(memory, len(rows))
        return cache


@dataclass(eq=False)
class NativeModel:
    program: _native.Program
    cache_format: _native.Format
    vocabulary: int
    context: int
    weight_bytes: int
    residuals: Sequence[tuple[Sublayer, int]] = ()  # With the bytes of each one's weights.
    reader: Reader | None = None
    shape: Shape = "tree"

    @property
    def sublayers(self) -> list[str]:
        return [sublayer.kind for sublayer, _ in self.residuals]

    def without(self, skipped: Collection[int]) -> "NativeModel":
        """The same weights and caches, with these sublayers passed over."""
        gone = [self.residuals[index] for index in skipped]
        return replace(
            self,
            program=self.program.bypassing([(s.after.index, s.before.index) for s, _ in gone]),
            weight_bytes=self.weight_bytes - sum(size for _, size in gone),
            residuals=(),
        )

    def open(self, source: EncoderInput | None = None) -> NativeCache:
        return completed(self.opening(source))

    def opening(self, source: EncoderInput | None = None) -> Sliced[NativeCache]:
        slots = self.program.new_cache(self.cache_format)
        if (source is None) != (self.reader is None):
            raise ValueError("An encoder-decoder needs a source, and no other model takes one.")
        if source and self.reader:
            rows = yield from self.reader.encoder.encode(source)
            yield from self.reader.attach(rows, slots, self.cache_format)
        return NativeCache(slots)

    def forward(self, segments: Sequence[Segment], groups: Sequence[int] = ()) -> Logits:
        caches, fields = [], []
        for segment in segments:
            cache = segment.cache
            assert isinstance(cache, NativeCache)
            if len(segment.parents) != len(segment.tokens):
                raise ValueError("A segment needs one parent for each token.")
            parents = [*cache.pending_parents, *segment.parents]
            _check_growth(cache.slots, cache.length + len(parents), cache.slots.capacity)
            caches.append(cache)
            fields.append((cache.slots, cache.length, parents, segment.tokens, segment.outputs))
        logits = self.program.forward(fields, groups)
        for cache, segment in zip(caches, segments, strict=True):
            cache.add(segment)
        return logits


def _check_growth(cache: _native.Cache, slots: int, held: int) -> None:
    growth = -((held - slots) // _native.PAGE_SLOTS) * cache.page_bytes
    if growth >= _CHECKED_GROWTH:
        require_memory(
            growth,
            f"Growing the cache to {slots:,} tokens",
            "Use a shorter text, int8 or int4 weights, or a smaller model.",
        )
