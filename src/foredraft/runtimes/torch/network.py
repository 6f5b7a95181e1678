"""A transformers module, which may be the user's own and so is left as it was found."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from foredraft.core.errors import ModelError
from foredraft.runtimes.torch.devices import free_bytes, synchronize

UNBOUNDED = 1 << 24  # The context of a model that states none.
FEATURES_ARGUMENT = "hidden_states"  # A draft head's input features: [batch, tokens, width].
_CONTEXT_KEYS = (
    "max_target_positions",
    "max_decoder_position_embeddings",
    "max_position_embeddings",
    "max_seq_len",
)
_DEPTH_KEYS = ("num_decoder_layers", "decoder_layers", "num_hidden_layers")


class Network:
    def __init__(self, module: Any, name: str) -> None:
        self.module, self.name = module, name
        self.config = module.config.get_text_config(decoder=True)
        self.has_encoder = bool(module.config.is_encoder_decoder)
        parameters = inspect.signature(module.forward).parameters
        self.takes = frozenset(parameters)
        self.feature_width = _feature_width(parameters.get(FEATURES_ARGUMENT), self.config)
        self.cache_argument = "cache" if "cache" in self.takes else "past_key_values"
        self.prefix = "decoder_" if self.has_encoder else ""  # Of the decoder's arguments.
        self.context = stated_limit(self.config, *_CONTEXT_KEYS)
        # Without the root, which a caller may want to hold only weakly.
        self._parts = list(module.modules())[1:]

    @property
    def device(self) -> torch.device:
        """Where inputs go. Offloaded weights claim to be on no real device."""
        device: torch.device = self.module.device
        return torch.device("cpu") if device.type == "meta" else device

    @cached_property
    def devices(self) -> set[torch.device]:
        """The accelerators that hold its weights."""
        return {w.device for w in self.module.parameters() if w.device.type not in ("cpu", "meta")}

    @property
    def decoder_layers(self) -> list[torch.nn.Module]:
        """Empty if the decoder is not a part of the module that holds them in one list."""
        # A flat config, such as BART's, loses `decoder_layers` when its decoder's part is taken.
        depths = {stated_limit(each, *_DEPTH_KEYS) for each in (self.config, self.module.config)}
        decoder = self.module.get_decoder()
        lists = decoder.children() if decoder in self._parts else ()
        found = (each for each in lists if isinstance(each, torch.nn.ModuleList))
        return next((list(layers) for layers in found if len(layers) in depths), [])

    @property
    def weight_bytes(self) -> int:
        """Those that a pass of the decoder reads."""
        weights = set(self.module.parameters())
        if self.has_encoder:
            weights -= set(self.module.get_encoder().parameters())
            if (head := self.module.get_output_embeddings()) is not None:
                weights |= set(head.parameters())
        return sum(weight.nbytes for weight in weights)

    def free_bytes(self) -> int | None:
        """On its accelerators together. None if it has none with memory of its own."""
        known = [free for free in map(free_bytes, self.devices) if free is not None]
        return sum(known) if known else None

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, device=self.device)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Without gradients or dropout."""
        training = [part for part in (self.module, *self._parts) if part.training]
        for part in training:
            part.training = False
        try:
            with torch.inference_mode(), enough_memory(f"running {self.name}"):
                yield
                for device in self.devices:
                    synchronize(device)
        finally:
            for part in training:
                part.training = True


def _feature_width(parameter: inspect.Parameter | None, config: Any) -> int:
    """A module is a draft head if its forward pass cannot do without features."""
    if parameter is None or parameter.default is not parameter.empty:
        return 0
    return int(getattr(config, "feature_width", None) or config.hidden_size)


def stated_limit(config: Any, *keys: str) -> int:
    limits = (getattr(config, key, None) for key in keys)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), UNBOUNDED)


@contextmanager
def enough_memory(doing: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA's allocator has an error class of its own.
        signs = ("out of memory", "can't allocate memory", "not enough memory")
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not any(
            sign in str(error) for sign in signs
        ):
            raise
        raise ModelError(
            f"Memory ran out while {doing}. Use shorter or fewer texts, a smaller dtype or model, "
            "or set device_map to auto."
        ) from error
