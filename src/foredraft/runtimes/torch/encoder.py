"""Runs an encoder once for an input, however many caches and models read the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import BaseModelOutput

from foredraft.core.contracts import PREFILL_CHUNK, EncoderInput
from foredraft.core.errors import InputError
from foredraft.core.machine import require_memory
from foredraft.core.pausing import Sliced
from foredraft.runtimes.torch.background import in_background
from foredraft.runtimes.torch.network import Network, stated_limit

Spectrogram = Callable[[EncoderInput], NDArray[np.float32]]  # [mel, frames]

# These hold a bias for every head and pair of tokens, and scores of the same size beside it.
_BIASED, _SCORE_COPIES = ("t5", "mt5", "umt5", "switch_transformers"), 2


@dataclass(eq=False)
class CrossAttention:
    """What a batch's cross-attention reads. The first pass fills the KV cache."""

    hidden: Tensor  # [members, length, width]
    mask: Tensor | None
    output: type
    cache: DynamicCache = field(default_factory=DynamicCache)

    def inputs(self) -> dict[str, Any]:
        masks = {} if self.mask is None else {"attention_mask": self.mask}
        return {"encoder_outputs": self.output(last_hidden_state=self.hidden), **masks}


@dataclass(eq=False)
class Encoding:
    """An encoder's output for one input."""

    hidden: Tensor  # [length, width]
    paddable: bool  # A mask for audio is in frames, which are not the encoder's positions.
    output: type  # The class in which the decoder expects the states.
    identity: object = field(default_factory=object)
    # Of the last batch in which it came first, with the identities of the members.
    last_batch: tuple[list[object], CrossAttention] | None = None

    @property
    def bytes(self) -> int:
        layers: Sequence[Any] = self.last_batch[1].cache.layers if self.last_batch else []
        states = [each for layer in layers for each in (layer.keys, layer.values)]
        return sum(each.nbytes for each in (self.hidden, *states) if each is not None)


def cross_attention(encodings: Sequence[Encoding]) -> CrossAttention:
    """Kept from pass to pass for as long as the batch has the same members."""
    first, members = encodings[0], [encoding.identity for encoding in encodings]
    if first.last_batch is None or first.last_batch[0] != members:
        states = [encoding.hidden for encoding in encodings]
        hidden, mask = pad_sequence(states, batch_first=True), None
        if any(len(own) < hidden.shape[1] for own in states):
            ones = [own.new_ones(len(own), dtype=torch.long) for own in states]
            mask = pad_sequence(ones, batch_first=True)
        first.last_batch = members, CrossAttention(hidden, mask, first.output)
    return first.last_batch[1]


class TorchEncoder:
    def __init__(self, network: Network, spectrogram: Spectrogram) -> None:
        self.network, self._spectrogram = network, spectrogram
        self._takes_audio = network.module.main_input_name != "input_ids"
        self._identical_to: WeakKeyDictionary[TorchEncoder, bool] = WeakKeyDictionary()

    def encode(self, source: EncoderInput | None) -> Encoding:
        if source is None:
            raise ValueError("An encoder-decoder needs an encoder input.")
        if self not in source.memo:
            if same := next((key for key in source.memo if self._equals(key)), None):
                self.adopt(source, source.memo[same].hidden, source.memo[same].output)
            else:
                output = self._run(source)
                self.adopt(source, output.last_hidden_state[0], type(output))
        encoding: Encoding = source.memo[self]
        return encoding

    def encoding(self, source: EncoderInput | None) -> Sliced[Encoding]:
        """`encode`, on a thread of its own if the input is a long text."""
        short = source is None or len(source.tokens) <= PREFILL_CHUNK
        # Offloaded weights come and go, so only one thread may run them.
        if short or any(weight.is_meta for weight in self.network.module.parameters()):
            return self.encode(source)
        return (yield from in_background(lambda: self.encode(source)))

    def adopt(self, source: EncoderInput, hidden: Tensor, output: type) -> None:
        """Take states that have been computed elsewhere."""
        source.memo[self] = Encoding(hidden, not self._takes_audio, output)

    def sample(self) -> EncoderInput:
        """A tiny input, for the probe."""
        source = EncoderInput([3, 4, 5])
        if self._takes_audio:
            module = self.network.module
            width = module.get_encoder().config.hidden_size
            states = torch.arange(3.0 * width).sin().view(3, width)
            self.adopt(source, states.to(self.network.device, module.dtype), BaseModelOutput)
        return source

    def _run(self, source: EncoderInput) -> Any:
        network = self.network
        encoder = network.module.get_encoder()
        if self._takes_audio:
            inputs = network.tensor(self._spectrogram(source)).to(network.module.dtype)
        else:
            self._check(source.tokens, encoder)
            inputs = network.tensor(list(source.tokens))
        with network.running():
            return encoder(inputs[None], return_dict=True)

    def _check(self, tokens: Sequence[int], encoder: Any) -> None:
        config = getattr(encoder, "config", self.network.config)
        limit = stated_limit(config, "max_encoder_position_embeddings", "max_position_embeddings")
        if not 0 < len(tokens) <= limit:
            raise InputError(
                f"The input has {len(tokens):,} tokens, but the encoder of {self.network.name} "
                f"takes 1 to {limit:,}. Give it a text of that length, in parts if need be."
            )
        known = getattr(config, "encoder_vocab_size", None) or config.get_text_config().vocab_size
        if not all(0 <= token < known for token in tokens):
            raise ValueError("A token lies outside the vocabulary.")
        if config.model_type in _BIASED and not self.network.devices:
            size = _SCORE_COPIES * config.num_heads * len(tokens) ** 2 * encoder.dtype.itemsize
            cure = "Shorten it, or let runtime be native."
            require_memory(size, f"Encoding {len(tokens):,} tokens on torch", cure)

    def _equals(self, other: object) -> bool:
        if not isinstance(other, TorchEncoder):
            return False
        if other not in self._identical_to:
            encoders = (each.network.module.get_encoder() for each in (self, other))
            self._identical_to[other] = _identical(*encoders)
        return self._identical_to[other]


def _identical(a: torch.nn.Module, b: torch.nn.Module) -> bool:
    ours, theirs = a.state_dict(), b.state_dict()
    return (
        _settings(a) == _settings(b)
        and ours.keys() == theirs.keys()
        and all(
            (weight.device, weight.dtype) == (theirs[name].device, theirs[name].dtype)
            and not weight.is_meta
            and torch.equal(weight, theirs[name])
            for name, weight in ours.items()
        )
    )


def _settings(encoder: torch.nn.Module) -> list[object]:
    """Each part's class and numbers, such as its heads and scales."""
    return [
        (type(part), {k: v for k, v in vars(part).items() if type(v) in (int, float)})
        for part in encoder.modules()
    ]
