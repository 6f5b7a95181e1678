"""The KV cache. It is written by slot, so a rollback only changes its length."""

from typing import Any, Self

import torch
from torch import Tensor

from foredraft.core.contracts import Segment
from foredraft.core.machine import require_memory
from foredraft.runtimes.slots import SlotCache
from foredraft.runtimes.torch.encoder import Encoding
from foredraft.runtimes.torch.segments import CheckedSegment

_SPARE_SLOTS = 128
_CHECKED_GROWTH = 1 << 24  # Bytes. Less is not worth asking the system about.


class TorchCache(SlotCache):
    def __init__(self, encoding: Encoding | None) -> None:
        super().__init__()
        self.encoding = encoding
        # By layer, and 0 for keys or 1 for values: [1, heads, slots, width].
        self.buffers: dict[tuple[int, int], Tensor] = {}

    @property
    def used(self) -> int:
        return self.length + self.pending

    @property
    def bytes(self) -> int:
        own = sum(buffer.nbytes for buffer in self.buffers.values())
        return own + (self.encoding.bytes if self.encoding else 0)

    def prefix(self, length: int) -> Self:
        """A copy with that much of the text, the same encoder output and nothing pending."""
        copy, tokens = type(self)(self.encoding), self.tokens[: max(length, 0)]
        with torch.inference_mode():
            for key, buffer in self.buffers.items():
                copy.write(key, buffer[:, :, : len(tokens)])
        copy.tokens = tokens
        return copy

    def write(self, key: tuple[int, int], states: Tensor) -> Tensor:
        """Put a pass's states after the used slots, and give all the slots up to their end."""
        used, count = self.used, states.shape[2]
        buffer = self.buffers.get(key)
        if buffer is None or buffer.shape[2] < used + count:
            buffer = self._grow(key, states, used + count)
        buffer.narrow(2, used, count).copy_(states)
        return buffer.narrow(2, 0, used + count)

    def _grow(self, key: tuple[int, int], states: Tensor, slots: int) -> Tensor:
        _, heads, _, width = states.shape
        room = slots + slots // 4 + _SPARE_SLOTS
        if states.is_cpu and (size := heads * room * width * states.itemsize) >= _CHECKED_GROWTH:
            cure = "Use a shorter text, a smaller dtype or a smaller model."
            require_memory(size, f"Growing the KV cache to {slots:,} tokens", cure)
        grown = states.new_zeros(1, heads, room, width)
        if (old := self.buffers.get(key)) is not None:
            grown[:, :, : old.shape[2]] = old
        self.buffers[key] = grown
        return grown

    def _gather(self, first: int, slots: list[int]) -> None:
        moved = [old for new, old in enumerate(slots, first) if old != new]
        if not moved:
            return
        start, indices = first + len(slots) - len(moved), dict[Any, Tensor]()
        with torch.inference_mode():
            for buffer in self.buffers.values():
                if buffer.device not in indices:
                    indices[buffer.device] = torch.tensor(moved, device=buffer.device)
                states = buffer.index_select(2, indices[buffer.device])
                buffer.narrow(2, start, len(moved)).copy_(states)

    def _release(self, first: int) -> None:
        keep = first + 8 * _SPARE_SLOTS
        for key, buffer in self.buffers.items():
            if buffer.shape[2] > 2 * keep:
                self.buffers[key] = buffer[:, :, :keep].clone()


TorchSegment = CheckedSegment[TorchCache]


def uncached(segment: Segment, cache: SlotCache, fresh: SlotCache) -> Segment:
    """The same outputs from an empty cache: the text, what is pending and the segment in one."""
    parents = [cache.length + parent for parent in (*cache.pending_parents, *segment.parents)]
    return Segment(
        fresh,
        [*cache.tokens, *cache.pending_tokens, *segment.tokens],
        [*range(-1, cache.length - 1), *parents],
        segment.outputs,
    )
