"""Downloads from the Hugging Face Hub, and explains its failures."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from foredraft.core.errors import ModelError, gist, shown

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "*.spm"]
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"
_UPDATE_SECONDS = 3.0  # Timeout of the check for a newer revision of a downloaded model.

log = logging.getLogger("foredraft")


def small_files(name: str, with_code: bool) -> Path:
    """The folder of a model's latest revision, with all but its weights."""
    with _fetching(name):
        fetch = partial(hub.snapshot_download, name, tqdm_class=_NoBar, **_revision_options(name))
        wanted = [*_SMALL_FILES, "*.py"] if with_code else _SMALL_FILES
        folder = Path(str(fetch(allow_patterns=wanted, ignore_patterns="*/*")))
        try:  # The library warns if no file matches, so one that does is named too.
            fetch(revision=folder.name, allow_patterns=["config.json", _MORE_TEMPLATES])
        except errors.LocalEntryNotFoundError:
            log.warning("%s has more chat templates, which could not be downloaded.", name)
    return folder


def weights_file(name: str, revision: str, file: str, progress: bool) -> None:
    """Nothing happens if the Hub has no such file."""
    with _fetching(name), suppress(errors.RemoteEntryNotFoundError):
        hub.hf_hub_download(name, file, revision=revision, tqdm_class=tqdm if progress else _NoBar)


def tensor_headers(name: str) -> dict[str, Any] | None:
    """By range requests. None when offline, or from a mirror without ranges."""
    try:
        files = hub.get_safetensors_metadata(name).files_metadata
    except Exception:  # Downloading the weights will report the error.
        return None
    return {tensor: each for file in files.values() for tensor, each in file.tensors.items()}


def has_weights(folder: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        shards = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
        if all((folder / shard).is_file() for shard in set(shards)):
            return True
    return (folder / SINGLE).is_file()


def _revision_options(name: str) -> dict[str, Any]:
    """A model that is downloaded starts even if the network hangs."""
    config = hub.try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str) or hub.is_offline_mode() or not has_weights(Path(config).parent):
        return {}
    revisions: list[str | None] = []

    def ask() -> None:
        with suppress(Exception):
            revisions.append(hub.model_info(name, timeout=_UPDATE_SECONDS).sha)

    # On a thread, since no timeout of the library's covers looking up the host.
    (thread := threading.Thread(target=ask, name="foredraft-hub", daemon=True)).start()
    thread.join(_UPDATE_SECONDS)
    if not revisions:
        log.info("The Hub does not answer, so %s is used as it was downloaded.", name)
        return {"local_files_only": True}
    return {"revision": revisions[0]} if revisions[0] == Path(config).parent.name else {}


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
