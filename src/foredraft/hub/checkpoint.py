"""Finds a model by Hub id or folder, and fetches its weights only when they are needed."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from foredraft.core.errors import ModelError, gist, shown
from foredraft.hub.tensors import Tensor, read_header
from foredraft.hub.tokenizer import Tokenizer

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


class Checkpoint:
    def __init__(self, name: str, progress: bool = False) -> None:
        self.name = name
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
            with _fetching(name):
                found = hub.snapshot_download(
                    name, allow_patterns=_SMALL_FILES, ignore_patterns="*/*", tqdm_class=_NoBar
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

    @cached_property
    def config(self) -> Any:
        """The language model's, as transformers reads it, with its defaults filled in."""
        from transformers import AutoConfig

        try:
            return AutoConfig.from_pretrained(
                self.folder, trust_remote_code=False
            ).get_text_config()
        except Exception as error:
            raise ModelError(
                f"The config.json of {self.name} is not valid: {gist(error)}. Restore the original."
            ) from error

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """Only what is written. Older checkpoints write it in config.json."""
        own = (self.folder / "generation_config.json").is_file()
        written = self._json("generation_config.json") if own else self._written_config
        return {key: value for key, value in written.items() if value is not None}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder, self.name)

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
