"""Which sublayers `self:skip` skips: the default set, or the one that a file names."""

import hashlib
import json
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from foredraft.core.contracts import Model
from foredraft.core.errors import InputError, gist, shown
from foredraft.core.text_input import read_text
from foredraft.hub.checkpoint import Checkpoint

_FORMAT, _VERSION = "foredraft-skip-set", 1
_SHAPE = ("model_type", "num_hidden_layers", "hidden_size", "vocab_size")
_SAMPLED_BYTES = 1 << 16


@runtime_checkable
class Skippable(Model, Protocol):
    @property
    def sublayers(self) -> Sequence[str]:
        """The kind of each, in order."""

    def without(self, skipped: Collection[int]) -> Model: ...


def usual_set(sublayers: Sequence[str]) -> list[int]:
    """The layers just before the middle, which changed fewest tokens in the models tried."""
    return [at for at in range(len(sublayers)) if 0.35 <= at / len(sublayers) < 0.55]


def write_set(path: Path, checkpoint: Checkpoint, skipped: Collection[int]) -> None:
    """Atomically."""
    record = {"format": _FORMAT, "version": _VERSION, "model": checkpoint.name}
    record |= {"shape": _shape(checkpoint), "weights": _digest(checkpoint)}
    fresh = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        fresh.write_text(json.dumps({**record, "skip": sorted(skipped)}) + "\n")
        fresh.replace(path)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Pick another path."
        ) from error
    finally:
        fresh.unlink(missing_ok=True)


def read_set(path: Path, checkpoint: Checkpoint) -> list[int]:
    cure = "Make one with `foredraft skip-search`, or use self:skip without a file."
    try:
        record = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {gist(error)}. {cure}") from error
    if not isinstance(record, dict) or record.get("format") != _FORMAT:
        raise InputError(f"{path} is not a skip set. {cure}")
    if record.get("version") != _VERSION:
        raise InputError(
            f"{path} has format version {shown(record.get('version'))}, but this Foredraft reads "
            f"version {_VERSION}. Upgrade it. Or: {cure}"
        )
    # The shape first, since it needs no download.
    if record.get("shape") != _shape(checkpoint) or (
        (digest := _digest(checkpoint)) and record.get("weights") not in (digest, None)
    ):
        raise InputError(
            f"{path} was made for {shown(record.get('model'))}, whose weights are not those of "
            f"{checkpoint.name}. {cure}"
        )
    skipped, config = record.get("skip"), checkpoint.config
    if config.is_encoder_decoder:
        count = 3 * (getattr(config, "num_decoder_layers", 0) or config.decoder_layers)
    else:
        count = 2 * config.num_hidden_layers
    if not isinstance(skipped, list) or not all(type(i) is int and 0 <= i < count for i in skipped):
        raise InputError(f"In {path}, skip must list sublayers from 0 to {count - 1}. {cure}")
    return sorted(set(skipped))


def _shape(checkpoint: Checkpoint) -> dict[str, Any]:
    return {key: getattr(checkpoint.config, key, None) for key in _SHAPE}


def _digest(checkpoint: Checkpoint) -> str | None:
    """Of the start of a few tensors, which tells a fine-tune from its base. None if loaded."""
    if checkpoint.module is not None:
        return None
    digest, tensors = hashlib.sha256(), sorted(checkpoint.tensors.items())
    for _, tensor in tensors[:: max(len(tensors) // 23, 1)]:
        if tensor.is_readable and tensor.shape and all(tensor.shape):
            digest.update(tensor.read(0, 1).tobytes()[:_SAMPLED_BYTES])
    return digest.hexdigest()
