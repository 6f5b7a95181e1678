"""A checkpoint in the transformers format, in a local folder or on the Hub."""

import os
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from foredraft.core.errors import ModelError, gist, shown
from foredraft.hub import download
from foredraft.hub.checkpoint import Checkpoint, without_nulls
from foredraft.hub.download import INDEX, SINGLE
from foredraft.hub.files import read_header, read_settings
from foredraft.hub.gguf import repository
from foredraft.hub.lora import ADAPTER_CONFIG
from foredraft.hub.tensors import Tensor
from foredraft.hub.tokenizer import Tokenizer


class FolderCheckpoint(Checkpoint):
    """Its weights are downloaded only when `tensors` is read."""

    config_name = "config.json"
    runs_on_torch = True

    def __init__(
        self,
        name: str,
        progress: bool = False,
        trust_remote_code: bool = False,
        revision: str | None = None,
    ) -> None:
        super().__init__(name, progress, trust_remote_code, revision)
        # Unlike Path's methods, these raise nothing for an overlong name or an unknown ~user.
        self._local = os.path.isdir(folder := os.path.expanduser(name))
        found: Path | None = Path(folder)
        if self._local:
            self.require_no_revision()
        elif download.is_path(name):
            raise ModelError(
                f"{shown(name)} is not a folder or a GGUF file. Give one of those, or a Hub id. A "
                "folder holds config.json and the safetensors weights."
            )
        else:
            found = download.small_files(name, trust_remote_code, revision)
        self._folder = found or Path(folder)
        if found is None or not os.path.isfile(found / "config.json"):
            raise self._without_config()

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
        return download.tensor_headers(self.name, self.folder.name) if self.needs_download else None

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
            download.weights_file(self.name, self.folder.name, file, self.progress)
        if not os.path.isfile(path):
            raise ModelError(
                f"{self.name} has no {file}. Foredraft reads only safetensors and GGUF: fetch "
                "the missing file, or convert the model with save_pretrained() in transformers."
            )
        return path

    def _json(self, file: str) -> dict[str, Any]:
        return read_settings(self.folder / file, self.name)

    def _without_config(self) -> ModelError:
        cure = "Give a model in the Hugging Face transformers format, or a GGUF file."
        if self._local:
            files = sorted(self.folder.glob("*.gguf"))
            cure = f"Give one of its GGUF files, such as {files[0]}." if files else cure
            adapter = os.path.isfile(self.folder / ADAPTER_CONFIG)
        else:
            listed = download.file_sizes(self.name, self.revision)
            cure = (
                repository.choices(self.name, listed) if repository.holds_models(listed) else cure
            )
            adapter = ADAPTER_CONFIG in listed
        cure = "It is an adapter: give it as lora, and its base as the model." if adapter else cure
        return ModelError(f"{self.name} has no config.json. {cure}")
