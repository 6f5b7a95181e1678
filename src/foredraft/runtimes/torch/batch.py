"""Lays segments out as one padded batch, and shows their KV caches to transformers as one.

The caches end at the same column, so they are padded on the left. New tokens start at the next, and
are padded on the right, where nothing attends to them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from foredraft.runtimes.torch.attention import SplitStates, joined
from foredraft.runtimes.torch.cache import TorchSegment
from foredraft.runtimes.torch.encoder import cross_attention
from foredraft.runtimes.torch.hidden import Tap, capturing
from foredraft.runtimes.torch.network import FEATURES_ARGUMENT, Network

Window = int | None  # How many positions a layer's attention spans, if not all.


@dataclass(frozen=True)
class SegmentOutput:
    logits: Tensor  # [outputs, vocabulary]
    hidden: dict[str, Tensor]  # By layer: [tokens, width].


class Batch:
    def __init__(self, members: Sequence[TorchSegment]) -> None:
        self.members = members
        self.past = max(member.cache.used for member in members)
        self.width = max(len(member.tokens) for member in members)
        # A new token may follow the text directly, however much is pending in between.
        self._text_end = self.past - max(member.cache.pending for member in members)

    def first_column(self, window: Window) -> int:
        return 0 if window is None else max(self._text_end - window + 1, 0)

    def run(
        self, network: Network, windows: Sequence[Window], taps: Mapping[str, Tap]
    ) -> list[SegmentOutput]:
        spans = [range(len(m.tokens) - m.outputs, len(m.tokens)) for m in self.members]
        inputs = self._inputs(network, windows)
        columns = list(range(self.width))
        if "logits_to_keep" in network.takes:
            columns = sorted({column for span in spans for column in span}) or columns[-1:]
            last = columns[0] + len(columns) == self.width
            inputs["logits_to_keep"] = len(columns) if last else torch.tensor(columns)
        with capturing(taps) as states:
            logits = network.module(**inputs, use_cache=True, return_dict=True).logits
        outputs = []
        for i, (member, span) in enumerate(zip(self.members, spans, strict=True)):
            start = columns.index(span[0]) if span else 0
            hidden = {name: each[i, : len(member.tokens)] for name, each in states.items()}
            outputs.append(SegmentOutput(logits[i, start : start + len(span)], hidden))
        return outputs

    def _inputs(self, network: Network, windows: Sequence[Window]) -> dict[str, Any]:
        members, prefix = self.members, network.prefix
        inputs: dict[str, Any] = {
            f"{prefix}input_ids": network.tensor([self._padded(m.tokens) for m in members])
        }
        if f"{prefix}position_ids" in network.takes:
            positions = [self._padded(m.positions[-len(m.tokens) :]) for m in members]
            inputs[f"{prefix}position_ids"] = network.tensor(positions)
        if features := [torch.tensor(m.features) for m in members if m.features is not None]:
            padded = pad_sequence(features, batch_first=True)
            inputs[FEATURES_ARGUMENT] = padded.to(network.device, network.module.dtype)
        if not all(member.is_chain for member in members):
            masks = {window: self._tree_mask(network, window) for window in set(windows)}
            named = {"sliding_attention" if w else "full_attention": m for w, m in masks.items()}
            inputs[f"{prefix}attention_mask"] = named if len(masks) > 1 else masks[windows[0]]
        elif any(pads := [self.past - member.cache.used for member in members]):
            real = np.arange(self.past + self.width) >= np.array(pads)[:, None]
            inputs[f"{prefix}attention_mask"] = network.tensor(real.astype(np.int64))

        cache: Any = DynamicCache()
        # One request needs a mask only for several tokens after a text. Without one, SDPA takes
        # its KV cache as it is.
        copies = len(members) > 1 or (self.past > 0 and self.width > 1)
        split = copies and network.config._attn_implementation == "sdpa"
        cache.layers = [_Layer(self, index, window, split) for index, window in enumerate(windows)]
        if encodings := [member.cache.encoding for member in members if member.cache.encoding]:
            encoded = cross_attention(encodings)
            inputs |= encoded.inputs()
            cache = EncoderDecoderCache(cache, encoded.cache)
        return {**inputs, network.cache_argument: cache}

    def _padded(self, values: list[int]) -> list[int]:
        return values + values[-1:] * (self.width - len(values))

    def _tree_mask(self, network: Network, window: Window) -> Tensor:
        """[members, 1, tokens, columns], to be added to the attention scores."""
        visible = np.zeros((len(self.members), 1, self.width, self.past + self.width), bool)
        for own, member in zip(visible[:, 0], self.members, strict=True):
            count, length = len(member.tokens), member.cache.length
            real = own[:count, self.past - member.cache.used : self.past + count]
            real[:, :length] = True
            real[:, length:] = member.ancestry()
            if window:
                positions = np.concatenate([np.arange(length), member.positions])
                real &= positions[-count:, None] - positions < window
            own[count:, -1] = True  # A fully masked row would give NaN.
        masked = network.tensor(~visible[..., self.first_column(window) :])
        mask = torch.zeros_like(masked, dtype=network.module.dtype)
        return mask.masked_fill_(masked, torch.finfo(mask.dtype).min)


class _Layer(DynamicLayer):
    """One layer of a batch's KV caches, for the length of a pass."""

    def __init__(self, batch: Batch, index: int, window: Window, split: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_sliding = window is not None
        self._batch, self._index, self._split = batch, index, split
        self._first, self._length = batch.first_column(window), batch.past

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self._length = self._batch.past + self._batch.width
        return self._store(0, key_states), self._store(1, value_states)

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length + query_length - self._first, self._first

    def _store(self, kind: int, states: Tensor) -> Tensor:
        columns = self._length - self._first
        parts = [
            member.cache.write((self._index, kind), states[i : i + 1])[:, :, -columns:]
            for i, member in enumerate(self._batch.members)
        ]
        return SplitStates.of(parts, columns) if self._split else joined(parts, columns)
