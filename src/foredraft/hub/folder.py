"""A checkpoint in the transformers format, in a local folder or on the Hub."""

import json
import os
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from safetensors import SafetensorError, safe_open

from foredraft.core.errors import ModelError, gist, shown
from foredraft.hub import download
from foredraft.hub.checkpoint import Checkpoint, without_nulls
from foredraft.hub.download import INDEX, SINGLE
from foredraft.hub.tensors import Tensor, damaged_file
from foredraft.hub.tokenizer import Tokenizer


class FolderCheckpoint(Checkpoint):
    """Its weights are downloaded only when `tensors` is read."""

    config_name = "config.json"
    runs_on_torch = True

    def __init__(self, name: str, progress: bool = False, trust_remote_code: bool = False) -> None:
        super().__init__(name, progress, trust_remote_code)
        # Unlike Path's methods, these raise nothing for an overlong name or an unknown ~user.
        self._local = os.path.isdir(folder := os.path.expanduser(name))
        if self._local:
            self._folder = Path(folder)
        elif os.path.exists(folder) or name.startswith(("/", ".", "~")):
            raise ModelError(
                f"{shown(name)} is not a folder. Give the folder that holds config.json and the "
                "safetensors weights, or a Hub id."
            )
        else:
            self._folder = download.small_files(name, with_code=trust_remote_code)
        if not os.path.isfile(self.folder / "config.json"):
            raise ModelError(
                f"{name} has no config.json. Give a model in the Hugging Face transformers format."
            )

    @property
    def folder(self) -> Path:
        return self._folder

    @cached_property
    def stored_config(self) -> dict[str, Any]:
        return self._json("config.json")

    def _parse_config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """Older checkpoints keep it in config.json."""
        own = (self.folder / "generation_config.json").is_file()
        return without_nulls(self._json("generation_config.json") if own else self.stored_config)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder, self.name, self.trust_remote_code)

    @cached_property
    def extractor(self) -> Any:
        from transformers import AutoFeatureExtractor

        try:
            return AutoFeatureExtractor.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            raise ModelError(
                f"The audio settings of {self.name} cannot be loaded: {gist(error)}. Put the "
                "model's preprocessor_config.json beside its weights."
            ) from error

    @property
    def needs_download(self) -> bool:
        return not self._local and not download.has_weights(self.folder)

    @cached_property
    def remote_tensors(self) -> dict[str, Any] | None:
        return download.tensor_headers(self.name) if self.needs_download else None

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        files = [SINGLE]
        if (self.folder / INDEX).is_file() and not (self.folder / SINGLE).is_file():
            shards = self._json(INDEX).get("weight_map")
            files = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
            if not files or any(PurePath(file).name != file for file in files):
                raise ModelError(f"The {INDEX} of {self.name} is damaged. Download it again.")
        return {name: t for file in files for name, t in _read_header(self._weights(file)).items()}

    def _weights(self, file: str) -> Path:
        path = self.folder / file
        if not os.path.isfile(path) and not self._local:
            download.weights_file(self.name, self.folder.name, file, self.progress)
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


def _read_header(path: Path) -> dict[str, Tensor]:
    """The safetensors library checks the file, but does not tell the offsets."""
    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            names = checked.keys()
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, SafetensorError) as error:
        raise damaged_file(path, error) from error
    return {
        name: Tensor(path, 8 + length + e["data_offsets"][0], e["dtype"], tuple(e["shape"]))
        for name in names
        for e in [header[name]]
    }
