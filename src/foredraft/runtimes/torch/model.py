"""The Model contract for a module whose only state is keys and values."""

import copy
from collections.abc import Collection, Sequence
from typing import Self

import torch
from torch import Tensor

from foredraft.core.contracts import EncoderInput, Segment, Shape
from foredraft.core.draft import Logits
from foredraft.core.pausing import Sliced
from foredraft.runtimes.torch.batch import Batch, Window
from foredraft.runtimes.torch.cache import TorchCache
from foredraft.runtimes.torch.encoder import TorchEncoder
from foredraft.runtimes.torch.network import Network
from foredraft.runtimes.torch.rows import Rows, checked
from foredraft.runtimes.torch.scores import as_logits
from foredraft.runtimes.torch.sublayers import Sublayer, skipping

_FREE_PADDING = 16  # Rows. Beyond these, a member's padding may not outnumber its own rows.


class TorchModel:
    def __init__(
        self,
        network: Network,
        encoder: TorchEncoder | None,
        vocabulary: int,
        windows: Sequence[Window],
    ) -> None:
        self.vocabulary = vocabulary
        self.context = network.context
        self.weight_bytes = network.weight_bytes
        self.encoder = encoder
        # The probe finds out how much more than this the module can do.
        self.shape: Shape = "chain"
        self.takes_padding = False  # Whether caches of different lengths can share a pass.
        self.blocks: Sequence[Sublayer] = ()
        self.network, self._windows = network, windows
        self.skipped: Sequence[Sublayer] = ()

    @property
    def sublayers(self) -> Sequence[str]:
        return [block.kind for block in self.blocks]

    def without(self, skipped: Collection[int]) -> Self:
        """A view that reads this model's caches. What it leaves pending must not be committed."""
        if not all(0 <= index < len(self.blocks) for index in skipped):
            raise ValueError(f"This model has {len(self.blocks)} sublayers that can be skipped.")
        view = copy.copy(self)
        added = [block for i, block in enumerate(self.blocks) if i in skipped]
        added = [block for block in added if block not in self.skipped]
        view.skipped = [*self.skipped, *added]
        for block in added:
            view.weight_bytes -= sum(
                w.nbytes for w in getattr(block.layer, block.name).parameters()
            )
        return view

    def open(self, source: EncoderInput | None = None) -> TorchCache:
        return TorchCache(self.encoder.encode(source) if self.encoder else None)

    def opening(self, source: EncoderInput | None = None) -> Sliced[TorchCache]:
        return TorchCache((yield from self.encoder.encoding(source)) if self.encoder else None)

    def free_bytes(self) -> int | None:
        return self.network.free_bytes()

    def forward(self, segments: Sequence[Segment], groups: Sequence[int] = ()) -> Logits:
        members = [checked(segment, TorchCache, self) for segment in segments]
        with self.network.running(), skipping(self.skipped):
            logits = self._score([rows for rows in members if rows.tokens])
            if not logits:
                logits = [torch.empty(0, self.vocabulary)]
            joined = as_logits(logits[0] if len(logits) == 1 else torch.cat(logits))
        for rows, segment in zip(members, segments, strict=True):
            rows.cache.add(segment)
        return joined

    def _score(self, members: Sequence[Rows[TorchCache]]) -> list[Tensor]:
        batches: list[list[Rows[TorchCache]]] = []
        for rows in sorted(members, key=lambda rows: -len(rows.tokens)):
            if batch := next((batch for batch in batches if self._fits(rows, batch[0])), None):
                batch.append(rows)
            else:
                batches.append([rows])
        logits: dict[Rows[TorchCache], Tensor] = {}
        for batch in batches:
            batch.sort(key=members.index)  # A steady order keeps the cross-attention's cache.
            logits.update(zip(batch, Batch(batch).run(self.network, self._windows), strict=True))
        return [logits[rows] for rows in members]

    def _fits(self, rows: Rows[TorchCache], widest: Rows[TorchCache]) -> bool:
        ours, theirs = rows.cache.encoding, widest.cache.encoding
        if ours and theirs and not ours.paddable and ours.hidden.shape != theirs.hidden.shape:
            return False
        if rows.cache.used + len(widest.tokens) > self.context:
            return False  # Some models keep tables of just that many columns.
        aligned = self.takes_padding or rows.cache.used == widest.cache.used
        return aligned and len(widest.tokens) <= 2 * len(rows.tokens) + _FREE_PADDING
