"""Captures a decoder's hidden states, with hooks that exist only for the length of a pass.

transformers' `output_hidden_states` would leave hooks on the module for every later pass, and it
gives the final norm's output in the place of the last layer's.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.runtimes.torch.network import Network


@dataclass(frozen=True)
class Tap:
    """Where a hidden state is read: at a module's input or at its output."""

    module: nn.Module
    at_input: bool = False


def find_taps(network: Network) -> dict[str, Tap]:
    """By the names of `HiddenStateModel.layers`. Empty if the decoder's layers are not found."""
    if not (layers := network.decoder_layers):
        return {}
    return {
        "embedding": Tap(layers[0], at_input=True),
        **{f"layers.{index}": Tap(layer) for index, layer in enumerate(layers)},
        "norm": Tap(network.module.get_decoder()),
    }


@contextmanager
def capturing(taps: Mapping[str, Tap]) -> Iterator[dict[str, Tensor]]:
    """Fills the dict during one pass: [segments, tokens, width] each, in float32 on the host."""
    states: dict[str, Tensor] = {}
    thread = threading.get_ident()

    def keep(name: str, value: Any) -> None:
        if threading.get_ident() != thread:  # An overlapped draft may run the same module.
            return
        if name in states:
            raise ValueError(f"{name} is computed more than once in a pass.")
        tensor = value if isinstance(value, Tensor) else value[0]
        states[name] = tensor.to("cpu", torch.float32, copy=True)  # A layer may work in place.

    def keep_input(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        keep(name, args[0] if args else kwargs["hidden_states"])

    def keep_output(name: str, module: nn.Module, args: Any, output: Any) -> None:
        keep(name, output)

    with ExitStack() as hooks:
        for name, tap in taps.items():
            hooks.enter_context(
                tap.module.register_forward_pre_hook(partial(keep_input, name), with_kwargs=True)
                if tap.at_input
                else tap.module.register_forward_hook(partial(keep_output, name))
            )
        yield states
