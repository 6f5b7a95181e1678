"""A model's n-gram table, in memory and in the disk cache."""

import hashlib
from contextlib import suppress
from functools import cached_property

import numpy as np

from foredraft.core.disk_cache import Arrays, DiskEntry
from foredraft.core.errors import ForedraftError
from foredraft.drafters.ngrams import Ngrams
from foredraft.drafters.samples import ORDER, WIDTH, Samples
from foredraft.hub.checkpoint import Checkpoint

_VERSION = 1
_HASHED_TENSORS = 16  # A row of each.


class NgramTable:
    def __init__(self, checkpoint: Checkpoint, vocabulary: int) -> None:
        self._checkpoint, self._vocabulary = checkpoint, vocabulary

    @cached_property
    def drafter(self) -> Ngrams | None:
        return Ngrams(samples) if (samples := self._read()) else None

    def latest(self) -> Samples:
        """Its own samples, or those on disk if another process has come further."""
        own = self.drafter.samples if self.drafter else Samples.none()
        if (stored := self._read()) and len(stored) > len(own):
            self.drafter = Ngrams(own := stored)
        return own

    def replace(self, samples: Samples) -> None:
        if len(samples) > len(self.latest()):
            self.drafter = Ngrams(samples)
            if self._entry and not self._entry.write(
                {k: np.asarray(v) for k, v in vars(samples).items()}
            ):
                self._entry = None  # It has warned, and need not again.

    @cached_property
    def _entry(self) -> DiskEntry | None:
        with suppress(ForedraftError):  # The weights' files may be gone since they were loaded.
            if self._checkpoint.tensors:  # A model that the caller has loaded has no files.
                return DiskEntry("ngrams", _VERSION, _fingerprint(self._checkpoint))
        return None

    def _read(self) -> Samples | None:
        arrays = self._entry.read() if self._entry else None
        if arrays is None or not _is_valid(arrays, self._vocabulary):
            return None
        rows = arrays["contexts"], arrays["successors"], arrays["probabilities"]
        return Samples(*rows, int(arrays["prompts"]))


def _fingerprint(checkpoint: Checkpoint) -> str:
    """It tells fine-tunes apart without reading all their weights, wherever their files lie."""
    tensors = sorted(checkpoint.tensors.items())
    adapter = checkpoint.lora.name if checkpoint.lora else None
    layout = [(name, each.dtype, each.shape) for name, each in tensors]
    digest = hashlib.sha256(repr((layout, adapter)).encode())
    matrices = [each for _, each in tensors if len(each.shape) > 1 and each.is_readable]
    for index in np.linspace(0, len(matrices) - 1, _HASHED_TENSORS * bool(matrices), dtype=int):
        digest.update(matrices[index].read(0, 1).tobytes())
    return digest.hexdigest()[:32]


def _is_valid(arrays: Arrays, vocabulary: int) -> bool:
    count = arrays["contexts"].size // ORDER if "contexts" in arrays else 0
    expected = {
        "contexts": (np.int32, (count, ORDER)),
        "successors": (np.int32, (count, WIDTH)),
        "probabilities": (np.float16, (count, WIDTH)),
        "prompts": (np.int64, ()),
    }
    if {name: (each.dtype.type, each.shape) for name, each in arrays.items()} != expected:
        return False
    successors, probabilities = arrays["successors"], arrays["probabilities"]
    in_range = (successors >= 0) & (successors < vocabulary) & (probabilities >= 0)
    return bool(in_range.all() and (probabilities <= 1).all() and 0 <= arrays["prompts"] < 1 << 31)
