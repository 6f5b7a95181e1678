"""The Model contract for a module whose only state is its KV cache."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch

from foredraft.core.contracts import HiddenStates, PassOutput, Segment, Shape
from foredraft.core.draft import Logits
from foredraft.core.errors import ModelError
from foredraft.runtimes.torch.base import TorchModelBase
from foredraft.runtimes.torch.batch import Batch, SegmentOutput, Window
from foredraft.runtimes.torch.cache import TorchCache, TorchSegment
from foredraft.runtimes.torch.encoder import Encoding, TorchEncoder
from foredraft.runtimes.torch.hidden import Tap
from foredraft.runtimes.torch.network import Network
from foredraft.runtimes.torch.scores import as_logits
from foredraft.runtimes.torch.segments import checked
from foredraft.runtimes.torch.sublayers import TorchSublayer, skipping

_FREE_PADDING = 16  # Tokens. Beyond these, a segment's padding may not outnumber its own tokens.


class TorchModel(TorchModelBase[TorchCache]):
    def __init__(
        self,
        network: Network,
        encoder: TorchEncoder | None,
        vocabulary: int,
        windows: Sequence[Window],
    ) -> None:
        super().__init__(network, encoder)
        self.vocabulary, self._windows = vocabulary, windows
        self.skipped: Sequence[TorchSublayer] = ()
        self.feature_width = 0
        # The probe finds out how much more than this the module can do.
        self.shape: Shape = "chain"
        self.takes_padding = False  # Whether KV caches of different lengths can share a pass.
        self.blocks: Sequence[TorchSublayer] = ()
        self.taps: Mapping[str, Tap] = {}
        self.hidden_widths: Mapping[str, int] = {}

    @property
    def sublayers(self) -> Sequence[str]:
        return [block.kind for block in self.blocks]

    @property
    def layers(self) -> Sequence[str]:
        return list(self.taps)

    def without(self, skipped: Collection[int]) -> Self:
        """A view that reads this model's KV caches. Its pending nodes must not be committed."""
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

    def forward(self, segments: Sequence[Segment], groups: Sequence[int] = ()) -> Logits:
        return self.forward_hidden(segments, groups).logits

    def forward_hidden(
        self,
        segments: Sequence[Segment],
        groups: Sequence[int] = (),
        layers: Sequence[str] = (),
        features: HiddenStates | None = None,
    ) -> PassOutput:
        taps = {name: self._tap(name) for name in layers}
        members = [checked(segment, TorchCache, self) for segment in segments]
        if self.feature_width or features is not None:
            members = self._with_features(members, features)
        with self.network.running(), skipping(self.skipped):
            outputs = self._run([member for member in members if member.tokens], taps)
            parts = [output.logits for output in outputs] or [torch.empty(0, self.vocabulary)]
            logits = as_logits(parts[0] if len(parts) == 1 else torch.cat(parts))
            hidden = {
                name: torch.cat([output.hidden[name] for output in outputs]).numpy()
                if outputs
                else np.empty((0, self.hidden_widths[name]), np.float32)
                for name in taps
            }
        for member, segment in zip(members, segments, strict=True):
            member.cache.add(segment)
        return PassOutput(logits, hidden)

    def _new_cache(self, encoding: Encoding | None) -> TorchCache:
        return TorchCache(encoding)

    def _with_features(
        self, members: Sequence[TorchSegment], features: HiddenStates | None
    ) -> list[TorchSegment]:
        name = self.network.name
        if not self.feature_width:
            raise ValueError(f"{name} takes no input features. Leave them out.")
        if features is None:
            raise ModelError(
                f"{name} is a draft head: it needs a target's hidden states beside each token. "
                "Pick a model that generates text by itself."
            )
        ends = list(accumulate((len(member.tokens) for member in members), initial=0))
        if features.shape != (shape := (ends[-1], self.feature_width)):
            raise ValueError(f"{name} needs features of shape {shape}, not {features.shape}.")
        return [
            replace(member, features=features[start:end])
            for member, (start, end) in zip(members, pairwise(ends), strict=True)
        ]

    def _tap(self, layer: str) -> Tap:
        if layer in self.taps:
            return self.taps[layer]
        known = f"Use embedding, layers.0 to layers.{len(self.taps) - 3}, or norm."
        cure = known if self.taps else "It gives no hidden states."
        raise ValueError(f"{self.network.name} has no layer {layer!r}. {cure}")

    def _run(self, members: Sequence[TorchSegment], taps: Mapping[str, Tap]) -> list[SegmentOutput]:
        batches: list[list[TorchSegment]] = []
        for member in sorted(members, key=lambda member: -len(member.tokens)):
            if batch := next((batch for batch in batches if self._fits(member, batch[0])), None):
                batch.append(member)
            else:
                batches.append([member])
        outputs: dict[TorchSegment, SegmentOutput] = {}
        for batch in batches:
            batch.sort(key=members.index)  # A steady order keeps the cross-attention's KV cache.
            done = Batch(batch).run(self.network, self._windows, taps)
            outputs.update(zip(batch, done, strict=True))
        return [outputs[member] for member in members]

    def _fits(self, member: TorchSegment, widest: TorchSegment) -> bool:
        """Whether the two can share a padded batch."""
        ours, theirs = member.cache.encoding, widest.cache.encoding
        if ours and theirs and not ours.paddable and ours.hidden.shape != theirs.hidden.shape:
            return False
        if member.cache.used + len(widest.tokens) > self.context:
            return False  # Some models keep tables of just that many columns.
        aligned = self.takes_padding or member.cache.used == widest.cache.used
        return aligned and len(widest.tokens) <= 2 * len(member.tokens) + _FREE_PADDING
