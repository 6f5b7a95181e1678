"""Finds a model by Hub id or folder, and fetches its weights only when they are needed."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import huggingface_hub as hub
import numpy as np
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm
from numpy.typing import NDArray

from foredraft.core.contracts import Source
from foredraft.core.errors import InputError, ModelError, gist, shown
from foredraft.hub.tensors import Tensor, read_header
from foredraft.hub.tokenizer import Tokenizer

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "*.spm"]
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

    def __init__(self, name: str, progress: bool = False, trust_remote_code: bool = False) -> None:
        self.name, self.trust_remote_code = name, trust_remote_code
        self._bar = tqdm if progress else _NoBar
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
            wanted = [*_SMALL_FILES, "*.py"] if trust_remote_code else _SMALL_FILES
            with _fetching(name):
                found = hub.snapshot_download(
                    name, allow_patterns=wanted, ignore_patterns="*/*", tqdm_class=_NoBar
                )
            self.folder = Path(found)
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

    def features(self, source: Source) -> NDArray[np.float32]:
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

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        files = [_SINGLE]
        if (self.folder / _INDEX).is_file() and not (self.folder / _SINGLE).is_file():
            shards = self._json(_INDEX).get("weight_map")
            files = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
            if not files or any(PurePath(file).name != file for file in files):
                raise ModelError(f"The {_INDEX} of {self.name} is damaged. Download it again.")
        return {name: t for file in files for name, t in read_header(self._weights(file)).items()}

    def _weights(self, file: str) -> Path:
        path = self.folder / file
        if not os.path.isfile(path) and not self._local:
            with _fetching(self.name), suppress(errors.RemoteEntryNotFoundError):
                revision = self.folder.name
                hub.hf_hub_download(self.name, file, revision=revision, tqdm_class=self._bar)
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


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ModelError(_explain(name, error)) from error


def _explain(name: str, error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if isinstance(cause, errors.HFValidationError):
        return f"{shown(name)} is neither a folder nor a Hub id such as openai-community/gpt2."
    if isinstance(cause, errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then set "
            "HF_TOKEN or run `hf auth login`."
        )
    if status in (401, 403, 404):
        return (
            f"There is no folder {name}, and the Hub has no such model that you may read "
            f"(HTTP {status}). Check the spelling; for a private model, set HF_TOKEN."
        )
    if hub.is_offline_mode():
        return (
            f"{name} is not fully downloaded, and offline mode is on. Unset HF_HUB_OFFLINE, or "
            "give a local folder."
        )
    return (
        f"{name} could not be downloaded: {gist(error.__cause__ or error)}. Check the network and "
        "the free disk space, or give a local folder."
    )
