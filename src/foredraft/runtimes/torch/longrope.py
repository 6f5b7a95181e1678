"""LongRoPE uses other frequencies at every position once the text is longer than a threshold.

transformers picks them by the furthest position in a pass. A draft token past the threshold would
so change the logits before it, and the cached keys go stale when the text crosses it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from foredraft.core.contracts import Segment
from foredraft.runtimes.torch.batch import SegmentOutput
from foredraft.runtimes.torch.cache import TorchCache, TorchSegment, uncached
from foredraft.runtimes.torch.encoder import Encoding
from foredraft.runtimes.torch.hidden import Tap
from foredraft.runtimes.torch.model import TorchModel
from foredraft.runtimes.torch.segments import checked


def rope_threshold(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return int(rope["original_max_position_embeddings"])


class LongRopeCache(TorchCache):
    threshold = 0
    long = False  # Whether its keys were computed with the long-context frequencies.

    def prefix(self, length: int) -> Self:
        copy = super().prefix(length)
        copy.threshold, copy.long = self.threshold, self.long
        return copy

    def restorable(self, length: int) -> int:
        """Below the threshold, keys with the long-context frequencies must be computed again."""
        return 0 if self.long and length < self.threshold else min(length, self.length)


class LongRopeModel(TorchModel):
    @property
    def _threshold(self) -> int:
        return rope_threshold(self.network.config) or self.context

    def _new_cache(self, encoding: Encoding | None) -> TorchCache:
        cache = LongRopeCache(encoding)
        cache.threshold = self._threshold
        return cache

    def _fits(self, member: TorchSegment, widest: TorchSegment) -> bool:
        same = self._needs_long(member)[0] == self._needs_long(widest)[0]
        return same and super()._fits(member, widest)

    def _run(self, members: Sequence[TorchSegment], taps: Mapping[str, Tap]) -> list[SegmentOutput]:
        if all(self._needs_long(member) == (_cache_of(member).long,) * 2 for member in members):
            return super()._run(members, taps)
        return [self._run_at_threshold(member, taps) for member in members]

    def _run_at_threshold(self, member: TorchSegment, taps: Mapping[str, Tap]) -> SegmentOutput:
        """The cache takes the first output's frequencies. Further tokens get a second pass."""
        cache, (near, far) = _cache_of(member), self._needs_long(member)
        if near == cache.long:
            [output] = super()._run([self._clamped(member, near)], taps)
        else:
            output, fresh = self._recompute(member, near, taps)
            if not self.skipped:  # A view's keys and values are no use to the whole model.
                cache.buffers, cache.long = fresh.buffers, near
        if far == near:
            return output
        long, _ = self._recompute(member, True, taps)

        def merged(below: Tensor, above: Tensor) -> Tensor:
            positions = torch.tensor(member.positions[-len(below) :], device=below.device)
            return torch.where(positions[:, None] >= self._threshold, above, below)

        hidden = {name: merged(output.hidden[name], long.hidden[name]) for name in taps}
        return SegmentOutput(merged(output.logits, long.logits), hidden)

    def _recompute(
        self, member: TorchSegment, long: bool, taps: Mapping[str, Tap]
    ) -> tuple[SegmentOutput, TorchCache]:
        """From the start of the text, into a new cache."""
        cache, fresh = member.cache, TorchCache(member.cache.encoding)
        segment = Segment(cache, member.tokens, member.parents[cache.pending :], member.outputs)
        everything = checked(uncached(segment, cache, fresh), TorchCache, self)
        [output] = super()._run([self._clamped(everything, long)], taps)
        hidden = {name: states[-len(member.tokens) :] for name, states in output.hidden.items()}
        return SegmentOutput(output.logits, hidden), fresh

    def _clamped(self, member: TorchSegment, long: bool) -> TorchSegment:
        """For the short frequencies, positions stop at the threshold. Later outputs go unused."""
        last = self.context if long else self._threshold - 1
        return replace(member, positions=[min(position, last) for position in member.positions])

    def _needs_long(self, member: TorchSegment) -> tuple[bool, bool]:
        """Whether the nearest output, and the furthest token, lie past the threshold."""
        new = member.positions[-len(member.tokens) :]
        nearest = min(new[-member.outputs :]) if member.outputs else max(new)
        return nearest >= self._threshold, max(new) >= self._threshold


def _cache_of(member: TorchSegment) -> LongRopeCache:
    assert isinstance(member.cache, LongRopeCache)
    return member.cache
