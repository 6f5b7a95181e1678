"""The checkpoint contract: a config, a tokenizer, and named tensors in any weight format."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.core.contracts import EncoderInput
from foredraft.core.errors import InputError, ModelError, gist, shown
from foredraft.hub.lora import Lora
from foredraft.hub.tensors import HEAD, Tensor
from foredraft.hub.tokenizer import Tokenizer
from foredraft.hub.unused_layers import warn_of_unused_layers

_DEFAULT_SOURCE_LIMIT = 16384  # Tokens, for an encoder with relative positions and so no limit.

_METHODS = {name: name for name in ("bitsandbytes", "compressed-tensors", "torchao", "quanto")}

# What each kind of model does.
KINDS = {
    "text": "continues a text",
    "text-to-text": "reads a text with an encoder",
    "speech": "transcribes audio",
}


class Checkpoint(ABC):
    """A checkpoint type supplies `stored_config`, `tokenizer` and `tensors`, under the names that
    transformers uses. The other members derive from those, or have defaults."""

    config_name = "config"  # What messages call it.
    runs_on_torch = False  # Whether transformers can load it from `folder`, or has loaded it.
    module: Any = None  # The transformers model, if the caller has loaded it.
    lora: Lora | None = None  # That the user has asked for.
    merges_lora = True  # Otherwise its weights stay as they are, and the adapter runs beside them.

    def __init__(
        self,
        name: str,
        progress: bool = False,
        trust_remote_code: bool = False,
        revision: str | None = None,
    ) -> None:
        self.name, self.progress, self.trust_remote_code = name, progress, trust_remote_code
        self.revision = revision

    @classmethod
    def recognizes(cls, name: str) -> bool:
        """Whether `open_checkpoint` should open this path or Hub id as this type."""
        return False

    @property
    @abstractmethod
    def stored_config(self) -> Mapping[str, Any]:
        """With the keys of a config.json, `model_type` among them. Defaults may be left out."""

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, Tensor]:
        """By name. It may download the weights, but reads only their headers."""

    @property
    def needs_download(self) -> bool:
        """Whether asking for `tensors` would fetch weights."""
        return False

    @property
    def remote_tensors(self) -> Mapping[str, Any] | None:
        """Each one's `dtype` and `shape`, if they are known before the download."""
        return None

    @property
    def folder(self) -> Path:
        """Its files in the transformers format."""
        raise ModelError(
            f"{self.name} is not in the transformers format, which torch needs. Give a folder or "
            "Hub id with config.json and safetensors weights."
        )

    @property
    def extractor(self) -> Any:
        """A speech model's feature extractor."""
        raise ModelError(
            f"{self.name} has no audio settings. Give a Whisper model in the transformers format."
        )

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """Only the settings that are stored."""
        return without_nulls(self.stored_config)

    @property
    def model_type(self) -> str:
        return str(self.stored_config.get("model_type"))

    @property
    def quantization(self) -> str | None:
        """The method that its config names, such as AWQ, GPTQ or bitsandbytes."""
        if not (settings := self.stored_config.get("quantization_config")):
            return None
        settings = settings if isinstance(settings, Mapping) else {}
        method = str(settings.get("quant_method", "mlx" if "group_size" in settings else ""))
        return _METHODS.get(method, method[:40].upper() or "an unnamed method")

    @property
    def runs_remote_code(self) -> bool:
        return self.trust_remote_code and bool(self.stored_config.get("auto_map"))

    @cached_property
    def full_config(self) -> Any:
        """As transformers reads it, with its defaults filled in."""
        self._require_known_type()
        try:
            return self._parse_config()
        except Exception as error:
            raise self.invalid_config(error) from error

    def _require_known_type(self) -> None:
        from transformers import CONFIG_MAPPING

        if self.model_type not in CONFIG_MAPPING and not self.trust_remote_code:
            raise ModelError(
                f"{self.name} brings Python code of its own, which would run on your machine. If "
                "you have read it and trust it, set trust_remote_code."
                if self.stored_config.get("auto_map")
                else f"{self.name} has the architecture {shown(self.model_type)}, which neither "
                "Foredraft nor the installed transformers knows. Upgrade transformers, or pick "
                "another model."
            )

    def _parse_config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.for_model(**copy.deepcopy(dict(self.stored_config)))

    def invalid_config(self, cause: Exception) -> ModelError:
        return ModelError(
            f"The {self.config_name} of {self.name} is not valid: {gist(cause)}. "
            "Restore the original."
        )

    @cached_property
    def config(self) -> Any:
        """The language model's part of `full_config`."""
        full = self.full_config
        return full if full.is_encoder_decoder else full.get_text_config()

    @property
    def kind(self) -> str:
        """One of `KINDS`."""
        if not self.full_config.is_encoder_decoder:
            return "text"
        return "speech" if self.model_type == "whisper" else "text-to-text"

    def require_kind(self, speech: bool) -> None:
        if speech and self.kind != "speech":
            raise InputError(
                f"{self.name} reads text, not audio. Transcribe with a Whisper model, such as "
                "openai/whisper-small."
            )
        if self.kind == "speech" and not speech:
            raise InputError(f"{self.name} transcribes audio, and takes no text. Use transcribe.")

    @property
    def source_limit(self) -> int:
        """The most tokens that its encoder takes."""
        config = getattr(self.config, "encoder", self.config)
        names = ("max_encoder_position_embeddings", "max_position_embeddings")
        return next(
            filter(None, (getattr(config, name, 0) for name in names)), _DEFAULT_SOURCE_LIMIT
        )

    @cached_property
    def start_tokens(self) -> list[int]:
        """The decoder start tokens of an encoder-decoder."""
        for key in ("decoder_start_token_id", "bos_token_id"):
            token = self.generation_config.get(key, getattr(self.config, key, None))
            if isinstance(token, int):
                return [token]
        raise ModelError(
            f"{self.name} names no decoder_start_token_id. Add it to its generation_config.json."
        )

    def features(self, source: EncoderInput) -> NDArray[np.float32]:
        """The padded window's spectrogram, as [bands, frames]."""
        extractor = self.extractor
        if (key := ("features", extractor.feature_size, extractor.n_samples)) not in source.memo:
            found = extractor(source.samples, sampling_rate=extractor.sampling_rate)
            source.memo[key] = found["input_features"][0]
        return np.asarray(source.memo[key], np.float32)

    @cached_property
    def shapes(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Each tensor's type and shape, without a download where that is possible.

        A head that only repeats the embedding is left out.
        """
        tensors = self.remote_tensors or self.tensors
        shapes = {name: (each.dtype, tuple(each.shape)) for name, each in tensors.items()}
        for name in [name for name in shapes if name.endswith(HEAD)] if self._ties_head else ():
            if sum(shape == shapes[name][1] for _, shape in shapes.values()) > 1:
                del shapes[name]
        return shapes

    @property
    def _ties_head(self) -> bool:
        """As stored: transformers calls every T5 tied."""
        default = getattr(self.config, "tie_word_embeddings", False)
        return bool(self.stored_config.get("tie_word_embeddings", default))

    def check_used(self, names: Collection[str]) -> None:
        """Takes the names of the tensors that its config has called for."""
        warn_of_unused_layers(self.name, self.tensors, names)

    def require_no_revision(self) -> None:
        if self.revision is not None:
            raise InputError(
                f"revision picks a version on the Hub, but {self.name} is on this machine. Leave "
                "revision out, or give a Hub id."
            )

    def find_tensor(self, names: Sequence[str]) -> Tensor | None:
        """The first that it has."""
        return next((self.tensors[name] for name in names if name in self.tensors), None)

    def require_tensor(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        """The first that it has, which must have this shape. Messages use the last name."""
        tensor, name = self.find_tensor(names), names[-1]
        cure = f"Use the {self.config_name} that came with these weights."
        if tensor is None:
            raise ModelError(
                f"The weights of {self.name} lack {name}, which its config needs. {cure}"
            )
        if tensor.shape != shape:
            raise ModelError(
                f"In {self.name}, {name} has the shape {list(tensor.shape)}, but the config "
                f"implies {list(shape)}. {cure}"
            )
        return tensor


def without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
