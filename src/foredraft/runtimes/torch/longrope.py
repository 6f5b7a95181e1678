"""LongRoPE turns every position by other angles once the text is longer than a threshold.

transformers picks the angles by the furthest position in a pass. A guess past the threshold would
so change the rows before it, and the keys in the cache go stale when the text crosses it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from foredraft.core.contracts import EncoderInput, Segment
from foredraft.runtimes.torch.cache import TorchCache, whole
from foredraft.runtimes.torch.model import TorchModel
from foredraft.runtimes.torch.rows import Rows, checked


def rope_threshold(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return int(rope["original_max_position_embeddings"])


class _Cache(TorchCache):
    long = False  # Which angles its keys have.


class LongRopeModel(TorchModel):
    def open(self, source: EncoderInput | None = None) -> TorchCache:
        return _Cache(super().open(source).encoding)

    @property
    def _threshold(self) -> int:
        return rope_threshold(self.network.config) or self.context

    def _fits(self, rows: Rows[TorchCache], widest: Rows[TorchCache]) -> bool:
        return self._reach(rows)[0] == self._reach(widest)[0] and super()._fits(rows, widest)

    def _score(self, members: Sequence[Rows[TorchCache]]) -> list[Tensor]:
        if all(self._reach(rows) == (self._is_long(rows),) * 2 for rows in members):
            return super()._score(members)
        return [self._cross(rows) for rows in members]

    def _cross(self, rows: Rows[TorchCache]) -> Tensor:
        """The cache takes the angles of the nearest row, and further rows are computed aside."""
        cache, (near, far) = rows.cache, self._reach(rows)
        assert isinstance(cache, _Cache)
        if near == cache.long:
            [logits] = super()._score([self._held(rows, near)])
        else:
            logits, fresh = self._afresh(rows, near)
            if not self.skipped:  # A view's states are no use to the model that it drafts for.
                cache.buffers, cache.long = fresh.buffers, near
        if far == near or not rows.outputs:
            return logits
        beyond = torch.tensor(rows.positions[-rows.outputs :]) >= self._threshold
        return torch.where(beyond[:, None].to(logits.device), self._afresh(rows, True)[0], logits)

    def _afresh(self, rows: Rows[TorchCache], long: bool) -> tuple[Tensor, TorchCache]:
        cache, fresh = rows.cache, TorchCache(rows.cache.encoding)
        segment = Segment(cache, rows.tokens, rows.parents[cache.pending :], rows.outputs)
        everything = checked(whole(segment, cache, fresh), TorchCache, self)
        return super()._score([self._held(everything, long)])[0], fresh

    def _held(self, rows: Rows[TorchCache], long: bool) -> Rows[TorchCache]:
        """For the short angles, rows past the threshold are held back. Their logits go unused."""
        last = self.context if long else self._threshold - 1
        return replace(rows, positions=[min(position, last) for position in rows.positions])

    def _reach(self, rows: Rows[TorchCache]) -> tuple[bool, bool]:
        """Whether the nearest row that matters, and the furthest, need the long angles."""
        new = rows.positions[-len(rows.tokens) :]
        nearest = min(new[-rows.outputs :]) if rows.outputs else max(new)
        return nearest >= self._threshold, max(new) >= self._threshold

    def _is_long(self, rows: Rows[TorchCache]) -> bool:
        return isinstance(rows.cache, _Cache) and rows.cache.long
