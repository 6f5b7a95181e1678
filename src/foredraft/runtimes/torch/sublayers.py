"""Finds a decoder's attention and MLP blocks, and leaves some out of a pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.runtimes.torch.network import Network

_NAMES = {"attention": ("self_attn", "attn", "attention"), "mlp": ("mlp",)}


@dataclass(frozen=True)
class TorchSublayer:
    kind: str
    layer: nn.Module
    name: str


def find_sublayers(network: Network) -> list[TorchSublayer]:
    """In order, or none if the decoder is not a list of layers with one block of each kind."""
    layers = [] if network.has_encoder else network.decoder_layers
    found = [
        TorchSublayer(kind, layer, name)
        for layer in layers
        for kind, names in _NAMES.items()
        for name in names
        if hasattr(layer, name)
    ]
    return found if [sublayer.kind for sublayer in found] == [*_NAMES] * len(layers) else []


@contextmanager
def skipping(sublayers: Sequence[TorchSublayer]) -> Iterator[None]:
    blocks = [getattr(each.layer, each.name) for each in sublayers]
    try:
        for each in sublayers:
            setattr(each.layer, each.name, _STAND_INS[each.kind])
        yield
    finally:
        for each, block in zip(sublayers, blocks, strict=True):
            setattr(each.layer, each.name, block)


class _NoMlp(nn.Module):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return torch.zeros_like(hidden_states)


class _NoAttention(nn.Module):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return torch.zeros_like(hidden_states), None


_STAND_INS = {"attention": _NoAttention(), "mlp": _NoMlp()}
