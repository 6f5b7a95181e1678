"""Finds a model by Hub id or folder, and fetches its weights only when they are needed."""

import copy
import json
import os
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.core.contracts import EncoderInput
from foredraft.core.errors import InputError, ModelError, gist, shown
from foredraft.hub import download
from foredraft.hub.download import INDEX, SINGLE
from foredraft.hub.tensors import HEAD, Tensor, read_header
from foredraft.hub.tokenizer import Tokenizer

_LONGEST_SOURCE = (
    16384  # Tokens, for an encoder with relative positions and so no limit of its own.
)

# What each kind of model does.
KINDS = {
    "text": "continues a text",
    "text-to-text": "reads a text with an encoder",
    "speech": "listens to audio",
}


class Checkpoint:
    module: Any = None  # The transformers model, if the caller has loaded it.
    outlined = False  # Its tensors are taken to be what its config implies.

    def __init__(self, name: str, progress: bool = False, trust_remote_code: bool = False) -> None:
        self.name, self.trust_remote_code = name, trust_remote_code
        self._progress = progress
        # Unlike Path's methods, these raise nothing for an overlong name or an unknown ~user.
        self._local = os.path.isdir(folder := os.path.expanduser(name))
        if self._local:
            self.folder = Path(folder)
        elif os.path.exists(folder) or name.startswith(("/", ".", "~")):
            raise ModelError(
                f"{shown(name)} is not a folder. Give the folder that holds config.json and the "
                "safetensors weights, or a Hub id."
            )
        else:
            self.folder = download.small_files(name, with_code=trust_remote_code)
        if not os.path.isfile(self.folder / "config.json"):
            raise ModelError(
                f"{name} has no config.json. Give a model in the Hugging Face transformers format."
            )

    @cached_property
    def _written_config(self) -> dict[str, Any]:
        return self._json("config.json")

    @property
    def model_type(self) -> str:
        return str(self._written_config.get("model_type"))

    @property
    def is_quantized(self) -> bool:
        return bool(self._written_config.get("quantization_config"))

    @property
    def has_own_code(self) -> bool:
        """That the user has allowed to run."""
        return self.trust_remote_code and bool(self._written_config.get("auto_map"))

    @cached_property
    def _whole_config(self) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig

        if self.model_type not in CONFIG_MAPPING and not self.trust_remote_code:
            raise ModelError(
                f"{self.name} brings Python code of its own, which would run on your machine. If "
                "you have read it and trust it, set trust_remote_code."
                if self._written_config.get("auto_map")
                else f"{self.name} has the architecture {shown(self.model_type)}, which neither "
                "Foredraft nor the installed transformers knows. Upgrade transformers, or pick "
                "another model."
            )
        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:
            raise ModelError(
                f"The config.json of {self.name} is not valid: {gist(error)}. Restore the original."
            ) from error

    @cached_property
    def config(self) -> Any:
        """The language model's, as transformers reads it, with its defaults filled in."""
        whole = self._whole_config
        return whole if whole.is_encoder_decoder else whole.get_text_config()

    @property
    def kind(self) -> str:
        """One of `KINDS`."""
        if not self._whole_config.is_encoder_decoder:
            return "text"
        return "speech" if self.model_type == "whisper" else "text-to-text"

    def require_kind(self, speech: bool) -> None:
        if speech and self.kind != "speech":
            raise InputError(
                f"{self.name} reads text, not audio. Transcribe with a Whisper model, such as "
                "openai/whisper-small."
            )
        if self.kind == "speech" and not speech:
            raise InputError(f"{self.name} listens to audio, and takes no text. Use transcribe.")

    @property
    def source_limit(self) -> int:
        """The most tokens that its encoder takes."""
        config = getattr(self.config, "encoder", self.config)
        names = ("max_encoder_position_embeddings", "max_position_embeddings")
        return next(filter(None, (getattr(config, name, 0) for name in names)), _LONGEST_SOURCE)

    @cached_property
    def start_tokens(self) -> list[int]:
        """What an encoder-decoder's text begins with."""
        for key in ("decoder_start_token_id", "bos_token_id"):
            token = self.generation_config.get(key, getattr(self.config, key, None))
            if isinstance(token, int):
                return [token]
        raise ModelError(
            f"{self.name} names no decoder_start_token_id. Add it to its generation_config.json."
        )

    @cached_property
    def extractor(self) -> Any:
        """It turns audio into what the encoder reads."""
        from transformers import AutoFeatureExtractor

        try:
            return AutoFeatureExtractor.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            raise ModelError(
                f"The audio settings of {self.name} cannot be loaded: {gist(error)}. Put the "
                "model's preprocessor_config.json beside its weights."
            ) from error

    def features(self, source: EncoderInput) -> NDArray[np.float32]:
        """The padded window's spectrogram, as [bands, frames]."""
        extractor = self.extractor
        if (key := ("features", extractor.feature_size, extractor.n_samples)) not in source.memo:
            found = extractor(source.samples, sampling_rate=extractor.sampling_rate)
            source.memo[key] = found["input_features"][0]
        return np.asarray(source.memo[key], np.float32)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """Only what is written. Older checkpoints write it in config.json."""
        own = (self.folder / "generation_config.json").is_file()
        written = self._json("generation_config.json") if own else self._written_config
        return {key: value for key, value in written.items() if value is not None}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder, self.name, self.trust_remote_code)

    @property
    def needs_download(self) -> bool:
        """Whether asking for `tensors` would fetch weights."""
        return self.module is None and not self._local and not download.has_weights(self.folder)

    def outline(self) -> "Checkpoint":
        """One that an architecture can be described from without its weights."""
        outline = copy.copy(self)
        outline.outlined = True
        return outline

    @cached_property
    def remote_tensors(self) -> dict[str, Any] | None:
        """Their types and shapes, if they are still to be downloaded and the Hub tells."""
        return download.tensor_headers(self.name) if self.needs_download else None

    @cached_property
    def shapes(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Each tensor's type and shape, without a download if the Hub tells them.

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
        """As the config has it in writing: transformers calls every T5 tied."""
        default = getattr(self.config, "tie_word_embeddings", False)
        return bool(self._written_config.get("tie_word_embeddings", default))

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        files = [SINGLE]
        if (self.folder / INDEX).is_file() and not (self.folder / SINGLE).is_file():
            shards = self._json(INDEX).get("weight_map")
            files = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
            if not files or any(PurePath(file).name != file for file in files):
                raise ModelError(f"The {INDEX} of {self.name} is damaged. Download it again.")
        return {name: t for file in files for name, t in read_header(self._weights(file)).items()}

    def _weights(self, file: str) -> Path:
        path = self.folder / file
        if not os.path.isfile(path) and not self._local:
            download.weights_file(self.name, self.folder.name, file, self._progress)
        if not os.path.isfile(path):
            raise ModelError(
                f"{self.name} has no {file}. Foredraft reads only safetensors weights: fetch the "
                "missing file, or convert the model with save_pretrained() in transformers."
            )
        return path

    def _json(self, file: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / file).read_bytes())
            if not isinstance(content, dict):
                raise ValueError("it is not an object")
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(
                f"The {file} of {self.name} cannot be read as JSON: {gist(error)}. "
                "Restore the original."
            ) from error
        return content
