"""Tensors in safetensors files, read a few rows at a time.

The library checks the file. It cannot hand bfloat16 to NumPy, and its mapping of the file would
double the resident memory while loading, so the bytes are read here.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from foredraft.core.errors import ModelError, gist

# bfloat16 is held as its bits.
DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}
HEAD = "lm_head.weight"
_COMPARED_VALUES = 1 << 20


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, first: int = 0, end: int | None = None) -> NDArray[Any]:
        """Rows `first` to `end`, as stored."""
        dtype, row = DTYPES[self.dtype], math.prod(self.shape[1:])
        count = (self.shape[0] if end is None else end) - first
        values = np.empty((count, *self.shape[1:]), dtype)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + first * row * dtype.itemsize)
                if file.readinto(values.data.cast("B")) != values.nbytes:
                    raise EOFError("it ends too soon")
        except (OSError, EOFError) as error:
            raise _damaged(self.path, error) from error
        return values


def widen(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == DTYPES["BF16"]:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def same_values(a: Tensor, b: Tensor) -> bool:
    """Of two tensors of one shape, however each is stored."""
    height, rows = a.shape[0], max(1, _COMPARED_VALUES // math.prod(a.shape[1:]))
    spans = ((first, min(first + rows, height)) for first in range(0, height, rows))
    return a == b or all(_equal(a.read(*span), b.read(*span)) for span in spans)


def _equal(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return a.tobytes() == b.tobytes() if a.dtype == b.dtype else np.array_equal(widen(a), widen(b))


def read_header(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            names = checked.keys()
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, SafetensorError) as error:
        raise _damaged(path, error) from error
    return {
        name: Tensor(path, 8 + length + e["data_offsets"][0], e["dtype"], tuple(e["shape"]))
        for name in names
        for e in [header[name]]
    }


def _damaged(path: Path, error: Exception) -> ModelError:
    return ModelError(
        f"The weights file {path} is truncated or damaged ({gist(error)}). "
        f"Delete {path.resolve()} and download it again."
    )
