"""Loads a checkpoint with transformers, or takes the module that the user has loaded."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import logging as transformers_logging

from foredraft.core.errors import ForedraftError, InputError, ModelError, gist, require_one_of
from foredraft.core.machine import in_units
from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.unused_layers import warn_of_unused_layers
from foredraft.runtimes.dtypes import stored_dtype
from foredraft.runtimes.torch.devices import find_device, free_bytes
from foredraft.runtimes.torch.lora import merge
from foredraft.runtimes.torch.model import TorchModel
from foredraft.runtimes.torch.network import Network, enough_memory
from foredraft.runtimes.torch.plain import PlainModel
from foredraft.runtimes.torch.probe import wrap

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_STORED = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ITEM_BYTES = {"F64": 8, "I64": 8, "I32": 4, "U32": 4, "I16": 2, "U16": 2}  # Others take one.
_LOADERS = {
    "text": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "text-to-text": (
        "AutoModelForSeq2SeqLM",
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ),
    "speech": ("AutoModelForSpeechSeq2Seq", modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
}


@dataclass(frozen=True)
class Placement:
    device: str | None = None
    dtype: str | None = None
    device_map: str | Mapping[str, Any] | None = None
    threads: int | None = None


class TorchLoader:
    """A model that has been checked, but not loaded yet.

    `size` is the bytes of its weights, and `bytes` what loading will take of the host's memory.
    """

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self.checkpoint, self._placement = checkpoint, placement
        if (module := checkpoint.module) is not None:
            self.bytes, self.size = 0, sum(weight.nbytes for weight in module.parameters())
            self.device = str(Network(module, checkpoint.name).device)
            return
        if placement.dtype is not None:
            require_one_of("dtype", placement.dtype, DTYPES)
        self._devices = _devices(placement)
        self.device = str(self._devices[0]) if self._devices else "cpu"
        _require_generative(checkpoint)
        self._dtype = DTYPES[placement.dtype] if placement.dtype else stored_torch_dtype(checkpoint)
        sizes = [
            math.prod(shape)
            * (self._dtype.itemsize if kind in _STORED else _ITEM_BYTES.get(kind, 1))
            for kind, shape in checkpoint.shapes.values()
        ]
        self.size = sum(sizes)
        # What the devices cannot hold stays on the host, and the rest passes through it.
        room = sum(free_bytes(device) or 0 for device in self._devices)
        spills = placement.device_map is not None or not room
        self.bytes = max(self.size - room if spills else 0, *sizes, 0)

    def load(self, advance: Callable[[int], None] = lambda size: None) -> TorchModel | PlainModel:
        checkpoint, module = self.checkpoint, self.checkpoint.module
        if self._placement.threads:
            torch.set_num_threads(self._placement.threads)
        try:
            with enough_memory(f"loading {checkpoint.name}"):
                module = self._read() if module is None else module
                model = wrap(Network(module, checkpoint.name), checkpoint.features)
        except ForedraftError:
            raise
        except Exception as error:  # transformers has no error class of its own.
            method = checkpoint.quantization
            form = f", which is quantized with {method}" if method else ""
            other = " Or give a GGUF file of the model." if method else ""
            raise ModelError(
                f"transformers cannot run {checkpoint.name}{form}: {gist(error)}. Check that its "
                f"files are whole, and install any package that it names.{other}"
            ) from error
        advance(self.bytes)
        return model

    def _read(self) -> Any:
        checkpoint, device_map = self.checkpoint, self._placement.device_map
        if device_map is None:
            [device] = self._devices
            self._require_device_memory(device)
            device_map = None if device.type == "cpu" else {"": device}
        checkpoint.tensors  # noqa: B018  Only now are the weights downloaded.
        with quietly():
            module, report = getattr(transformers, _LOADERS[checkpoint.kind][0]).from_pretrained(
                checkpoint.folder,
                dtype=self._dtype,
                device_map=dict(device_map) if isinstance(device_map, Mapping) else device_map,
                use_safetensors=True,
                trust_remote_code=checkpoint.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # So that they are reported, and not only logged.
            )
        # transformers would fill these with random numbers.
        if unread := {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}:
            raise ModelError(
                f"The weights of {checkpoint.name} do not fit its config.json: {min(unread)} is "
                "missing or has another shape. Give a whole model that generates text."
            )
        warn_of_unused_layers(checkpoint.name, report["unexpected_keys"], module.state_dict())
        if checkpoint.lora:
            merge(checkpoint.lora, module)
        return module

    def _require_device_memory(self, device: torch.device) -> None:
        if (free := free_bytes(device)) is not None and self.size > free:
            raise ModelError(
                f"{self.checkpoint.name} needs {in_units(self.size)} on {device}, but only "
                f"{in_units(free)} is free. Set device_map to auto, or pick a smaller dtype or "
                "model."
            )


def _devices(placement: Placement) -> list[torch.device]:
    """Those that weights may go to."""
    if (device_map := placement.device_map) is None:
        return [find_device(placement.device)]
    if placement.device is not None:
        raise InputError("device and device_map both say where the model goes. Set only one.")
    if isinstance(device_map, Mapping):
        places = {f"cuda:{p}" if isinstance(p, int) else str(p) for p in device_map.values()}
        return [find_device(place) for place in sorted(places - {"disk"})]
    require_one_of("device_map", device_map, DEVICE_MAPS)
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _require_generative(checkpoint: Checkpoint) -> None:
    kind, config = checkpoint.model_type, checkpoint.config
    if checkpoint.trust_remote_code and kind not in transformers.CONFIG_MAPPING:
        return
    # BERT-like models have a causal class too, which is bidirectional unless the config forbids it.
    masked = checkpoint.kind == "text" and kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if kind not in _LOADERS[checkpoint.kind][1] or (masked and not causal):
        raise ModelError(
            f"{checkpoint.name} ({kind}) is neither a causal language model nor an "
            "encoder-decoder. Pick a model that generates text."
        )


def stored_torch_dtype(checkpoint: Checkpoint) -> torch.dtype:
    return _STORED[stored_dtype(checkpoint)]


@contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers: the caller shows the progress, and raises what is wrong."""
    verbosity = transformers_logging.get_verbosity()
    hook = transformers_logging.set_tqdm_hook(
        lambda make, args, options: make(*args, **{**options, "disable": True})
    )
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        transformers_logging.set_tqdm_hook(hook)
