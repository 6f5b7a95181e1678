"""The Model contract for state that only moves forward, such as a recurrent layer's.

The module is driven as its own generate() drives it: a whole text, and then a token at a time.
Any other request reads the text again from its start.
"""

from collections.abc import Collection, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from foredraft.core.contracts import EncoderInput, Segment, Shape
from foredraft.core.draft import Logits
from foredraft.core.pausing import Sliced
from foredraft.runtimes.slots import SlotCache
from foredraft.runtimes.torch.encoder import Encoding, TorchEncoder, crossing
from foredraft.runtimes.torch.network import Network
from foredraft.runtimes.torch.rows import Rows, checked
from foredraft.runtimes.torch.scores import as_logits


class PlainCache(SlotCache):
    def __init__(self, encoding: Encoding | None) -> None:
        super().__init__()
        self.encoding = encoding
        self.read: list[int] = []  # The text that the state stands for.
        self.state: dict[str, Any] = {}

    def _gather(self, first: int, sources: list[int]) -> None:
        """A chain is in its place already."""

    def _release(self, first: int) -> None:
        if first < len(self.read):
            self.read, self.state = [], {}


class PlainModel:
    sublayers: Sequence[str] = ()

    def __init__(self, network: Network, encoder: TorchEncoder | None) -> None:
        self.shape: Shape = "plain"
        self.context = network.context
        self.weight_bytes = network.weight_bytes
        self.encoder = encoder
        self.network = network
        with network.running():  # A config's vocab_size is not always the width of the head.
            cache = self.open(encoder.sample() if encoder else None)
            self.vocabulary = int(self._read(cache, [1]).shape[1])

    def without(self, skipped: Collection[int]) -> Self:
        if skipped:
            raise ValueError("This model has 0 sublayers that can be skipped.")
        return self

    def open(self, source: EncoderInput | None = None) -> PlainCache:
        return PlainCache(self.encoder.encode(source) if self.encoder else None)

    def opening(self, source: EncoderInput | None = None) -> Sliced[PlainCache]:
        return PlainCache((yield from self.encoder.encoding(source)) if self.encoder else None)

    def free_bytes(self) -> int | None:
        return self.network.free_bytes()

    def forward(self, segments: Sequence[Segment], groups: Sequence[int] = ()) -> Logits:
        members = [checked(segment, PlainCache, self) for segment in segments]
        with self.network.running():
            # Tokens that need no logits wait, so that a prompt is read in one piece.
            logits = [self._score(rows) for rows in members if rows.outputs]
            joined = as_logits(torch.cat(logits) if logits else torch.empty(0, self.vocabulary))
        for rows, segment in zip(members, segments, strict=True):
            rows.cache.add(segment)
        return joined

    def _score(self, rows: Rows[PlainCache]) -> Tensor:
        cache = rows.cache
        text = [*cache.tokens, *cache.pending_tokens, *rows.tokens]
        ends = range(len(text) - rows.outputs + 1, len(text) + 1)
        return torch.cat([self._read(cache, text[:end]) for end in ends])

    def _read(self, cache: PlainCache, text: list[int]) -> Tensor:
        """The logits after a text, [1, vocabulary]."""
        network = self.network
        state = cache.state if cache.read == text[:-1] else {}
        cache.read, cache.state = [], {}  # A pass that fails leaves the state half changed.
        options = crossing([cache.encoding]).inputs() if cache.encoding else {}
        if "position_ids" in network.takes and not network.has_encoder:
            options["position_ids"] = torch.arange(len(text), device=network.device)[None]
        if "logits_to_keep" in network.takes:
            options["logits_to_keep"] = 1
        inputs = network.module.prepare_inputs_for_generation(
            network.tensor([text]),
            next_sequence_length=1 if state else None,
            is_first_iteration=not state,
            use_cache=True,
            **options,
            **state,
        )
        output = network.module(**inputs, return_dict=True)
        cache.read = text
        cache.state = {name: output[name] for name in ALL_CACHE_NAMES if name in output}
        logits: Tensor = output.logits[:, -1]
        return logits
