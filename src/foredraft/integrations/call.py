"""One call of generate(), as transformers has prepared it for a decoding method."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation.configuration_utils import GenerationMode
from transformers.generation.utils import GENERATION_MODES_MAPPING

from foredraft.core.contracts import EncoderInput
from foredraft.core.errors import InputError

# Any other input could change the logits.
_UNDERSTOOD = {
    "attention_mask",
    "cache",
    "decoder_attention_mask",
    "encoder_outputs",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "position_ids",
    "use_cache",
}
_HOP = 160  # Samples to a frame of Whisper's spectrogram.


@dataclass(frozen=True)
class Call:
    model: Any
    input_ids: Tensor  # [rows, length], of the decoder, with a row for each returned sequence.
    inputs: Tensor | None  # [prompts, ...], as the caller gave them.
    processors: Any
    criteria: Any
    config: Any
    kwargs: dict[str, Any]
    streamer: Any = None
    synced_gpus: bool | None = None
    assistant_model: Any = None

    @property
    def has_encoder(self) -> bool:
        return bool(self.model.config.is_encoder_decoder)

    @property
    def mask(self) -> Tensor:
        """Which of `input_ids` are not padding."""
        given = self.kwargs.get("decoder_attention_mask" if self.has_encoder else "attention_mask")
        return (torch.ones_like(self.input_ids) if given is None else given).bool().cpu()

    def prompts(self) -> list[list[int]]:
        pairs = zip(self.input_ids.cpu(), self.mask, strict=True)
        return [tokens[real].tolist() for tokens, real in pairs]

    def sources(self) -> list[tuple[EncoderInput, Tensor]]:
        """For each prompt, the encoder's input, where that is known, and its hidden states."""
        copies = self.config.num_return_sequences
        states = self.kwargs["encoder_outputs"].last_hidden_state[::copies]
        mask, sources = self.kwargs.get("attention_mask"), []
        for index, hidden in enumerate(states):
            given = torch.empty(0) if self.inputs is None else self.inputs[index].cpu()
            if self.model.main_input_name != "input_ids":
                sources.append((_audio(given), hidden))
                continue
            real = torch.ones(len(hidden)) if mask is None else mask[index * copies]
            real = real.bool().cpu()
            # With encoder_outputs alone, the inputs are negative placeholders.
            known = given.shape == real.shape and bool((given >= 0).all())
            sources.append((EncoderInput(given[real].tolist() if known else ()), hidden[real]))
        return sources

    def obstacle(self) -> str | None:
        """Why speculation could not promise transformers' answer, whatever the model can do."""
        config, kwargs = self.config, self.kwargs
        if (mode := self._mode) not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            return f"it asks for {mode.value.replace('_', ' ')}"
        if config.output_attentions or config.output_hidden_states:
            return "it asks for attentions or hidden states"
        if others := [k for k, v in kwargs.items() if k not in _UNDERSTOOD and v is not None]:
            return f"it passes {', '.join(others)}"
        if getattr(kwargs.get("cache"), "_is_user_defined", False):
            return "it brings a cache of its own"
        if config.cache_implementation not in (None, "dynamic"):
            return f"it asks for a {config.cache_implementation} cache"
        if self._method_options()["synced_gpus"]:
            return "it synchronizes several processes"
        if self.model.training:
            return "the model is in training mode, which model.eval() ends"
        return self._odd_layout()

    def hand_back(self) -> Any:
        """What generate() would have done."""
        name = GENERATION_MODES_MAPPING[self._mode]
        if not hasattr(self.model, name):
            raise InputError(
                f"transformers runs {self._mode.value.replace('_', ' ')} as a custom method too, "
                f"and a call can have only one. Set custom_generate to {name!r} instead."
            )
        options = self._method_options()
        if self._mode == GenerationMode.ASSISTED_GENERATION:
            options["inputs_tensor"] = self.inputs
        else:
            options.pop("assistant_model", None)
        return getattr(self.model, name)(
            self.input_ids,
            logits_processor=self.processors,
            stopping_criteria=self.criteria,
            generation_config=self.config,
            **options,
            **self.kwargs,
        )

    @property
    def _mode(self) -> Any:
        return self.config.get_generation_mode(self.assistant_model)

    def _method_options(self) -> dict[str, Any]:
        withheld = self.synced_gpus, self.assistant_model, self.streamer
        return dict(self.model._extract_generation_mode_kwargs(None, {}, *withheld))

    def _odd_layout(self) -> str | None:
        mask = self.mask
        if mask.shape != self.input_ids.shape or mask.ndim != 2 or not mask.numel():
            return "its attention mask does not have the shape of its tokens"
        if not mask[:, -1].all() or (mask[:, :-1] & ~mask[:, 1:]).any():
            return "its padding is not all on the left"
        if (positions := self.kwargs.get("position_ids")) is not None and (
            positions.ndim != 2 or ((positions.cpu() != mask.cumsum(1) - 1) & mask).any()
        ):
            return "it has position ids of its own"
        if not self.has_encoder:
            return None
        if not mask.all():
            return "its decoder's prompts are padded"
        states = getattr(self.kwargs.get("encoder_outputs"), "last_hidden_state", None)
        if states is None or len(states) != len(mask):
            return "its encoder's output is not a state for each position"
        source_mask = self.kwargs.get("attention_mask")
        if source_mask is None or self.model.config.model_type == "whisper":  # It ignores one.
            return None
        in_tokens = self.model.main_input_name == "input_ids"
        if source_mask.shape == states.shape[:2] if in_tokens else source_mask.all():
            return None
        return "its attention mask does not match the encoder's positions"


def _audio(features: Tensor) -> EncoderInput:
    """The samples are gone, but a draft with the target's spectrogram never asks for them."""
    if features.ndim != 2:
        return EncoderInput()
    bands, frames = features.shape
    memo = {("features", bands, frames * _HOP): features.float().numpy()}
    return EncoderInput(samples=np.zeros(frames * _HOP, np.float32), memo=memo)
