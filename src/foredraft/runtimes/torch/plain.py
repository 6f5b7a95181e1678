"""The Model contract for state that cannot be rolled back, such as a recurrent layer's.

The module is driven as its own generate() drives it: one prefill, and then a token a pass. A text
that the state cannot be continued to is prefilled again from its start.
"""

from collections.abc import Collection, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from foredraft.core.contracts import Segment, Shape
from foredraft.core.draft import Logits
from foredraft.runtimes.slots import SlotCache
from foredraft.runtimes.torch.base import TorchModelBase
from foredraft.runtimes.torch.encoder import Encoding, TorchEncoder, cross_attention
from foredraft.runtimes.torch.network import Network
from foredraft.runtimes.torch.scores import as_logits
from foredraft.runtimes.torch.segments import CheckedSegment, checked


class PlainCache(SlotCache):
    def __init__(self, encoding: Encoding | None, resumes_prefill: bool) -> None:
        super().__init__()
        self.encoding, self._resumes_prefill = encoding, resumes_prefill
        self.state: dict[str, Any] = {}
        self.state_tokens: list[int] = []  # The text that the state was computed from.

    def restorable(self, length: int) -> int:
        """Only the text of its one state, and only if a prefill can go on from there."""
        return self.state_prefix(self.tokens[:length]) if self._resumes_prefill else 0

    def state_prefix(self, text: list[int]) -> int:
        """How many of a text's first tokens the state stands for."""
        count = len(self.state_tokens)
        return count if self.state and text[:count] == self.state_tokens else 0

    def _gather(self, first: int, slots: list[int]) -> None:
        """A chain is in its place already."""

    def _release(self, first: int) -> None:
        if first < len(self.state_tokens):
            self.state_tokens, self.state = [], {}


class PlainModel(TorchModelBase[PlainCache]):
    sublayers: Sequence[str] = ()

    def __init__(self, network: Network, encoder: TorchEncoder | None) -> None:
        super().__init__(network, encoder)
        self.shape: Shape = "plain"
        # Whether a pass of several tokens can go on from a state. The probe finds out.
        self.resumes_prefill = False
        with network.running():  # A config's vocab_size is not always the width of the head.
            cache = self.open(encoder.sample() if encoder else None)
            self.vocabulary = int(self._logits_after(cache, [1]).shape[1])

    def without(self, skipped: Collection[int]) -> Self:
        if skipped:
            raise ValueError("This model has 0 sublayers that can be skipped.")
        return self

    def forward(self, segments: Sequence[Segment], groups: Sequence[int] = ()) -> Logits:
        members = [checked(segment, PlainCache, self) for segment in segments]
        with self.network.running():
            # Tokens that need no logits wait, so that a prompt is prefilled in one pass.
            logits = [self._run(member) for member in members if member.outputs]
            joined = as_logits(torch.cat(logits) if logits else torch.empty(0, self.vocabulary))
        for member, segment in zip(members, segments, strict=True):
            member.cache.add(segment)
        return joined

    def _new_cache(self, encoding: Encoding | None) -> PlainCache:
        return PlainCache(encoding, self.resumes_prefill)

    def _run(self, member: CheckedSegment[PlainCache]) -> Tensor:
        cache = member.cache
        text = [*cache.tokens, *cache.pending_tokens, *member.tokens]
        ends = range(len(text) - member.outputs + 1, len(text) + 1)
        return torch.cat([self._logits_after(cache, text[:end]) for end in ends])

    def _logits_after(self, cache: PlainCache, text: list[int]) -> Tensor:
        """[1, vocabulary]"""
        network, cached = self.network, cache.state_prefix(text[:-1])
        continues = cached and (self.resumes_prefill or cached == len(text) - 1)
        state = cache.state if continues else {}
        cache.state_tokens, cache.state = [], {}  # A pass that fails leaves the state half changed.
        options = cross_attention([cache.encoding]).inputs() if cache.encoding else {}
        if "position_ids" in network.takes and not network.has_encoder:
            options["position_ids"] = torch.arange(len(text), device=network.device)[None]
        if "logits_to_keep" in network.takes:
            options["logits_to_keep"] = 1
        inputs = network.module.prepare_inputs_for_generation(
            network.tensor([text]),
            next_sequence_length=len(text) - cached if state else None,
            is_first_iteration=not state,
            use_cache=True,
            **options,
            **state,
        )
        output = network.module(**inputs, return_dict=True)
        cache.state_tokens = text
        cache.state = {name: output[name] for name in ALL_CACHE_NAMES if name in output}
        logits: Tensor = output.logits[:, -1]
        return logits
