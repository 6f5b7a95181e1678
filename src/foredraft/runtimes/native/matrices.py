"""Reads weights into the core's matrices, in the format asked for or the narrowest exact one."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft import _native
from foredraft._native import Format, Matrix
from foredraft.hub.tensors import DTYPES, widen
from foredraft.runtimes.native.graph import Weights

_STORED = {"F32": Format.f32, "F16": Format.f16, "BF16": Format.bf16}
_CHUNK_BYTES = 1 << 22
_SAMPLED_ROWS = 4


class _InexactError(Exception):
    """A later row needs more bits than the sampled ones did."""


class Formats:
    def __init__(self, asked: str) -> None:
        self.quantized = asked != "stored"
        self._asked = asked
        self._dtypes: dict[Weights, str] = {}

    def size(self, weights: Weights) -> int:
        return Matrix.bytes_for(self._format(weights), weights.outputs, weights.inputs)

    def read(
        self,
        weights: Weights,
        runtime: _native.Runtime,
        channel_scales: Sequence[float],
        pool: Executor,
    ) -> Matrix:
        matrix = Matrix(
            runtime, self._format(weights), weights.outputs, weights.inputs, channel_scales
        )
        try:
            _fill(matrix, weights, self._dtype(weights), pool.map)
        except _InexactError:
            self._dtypes[weights] = "F32"
            return self.read(weights, runtime, channel_scales, pool)
        return matrix

    def _format(self, weights: Weights) -> Format:
        if not self.quantized:
            return _STORED[self._dtype(weights)]
        # Errors in the embedding and the head go straight into the logits.
        return Format.int8 if weights.table else Format[self._asked]

    def _dtype(self, weights: Weights) -> str:
        """Many float32 checkpoints were widened from 16 bits, and can be narrowed with no loss."""
        if weights not in self._dtypes:
            stored = {tensor.dtype for tensor in weights.tensors}
            self._dtypes[weights] = dtype = stored.pop() if len(stored) == 1 else "F32"
            if dtype == "F32" and not self.quantized:
                rows = [t.read(0, min(_SAMPLED_ROWS, t.shape[0])) for t in weights.tensors]
                for narrow in ("F16", "BF16"):
                    if all(_converted(part, narrow) is not None for part in rows):
                        self._dtypes[weights] = narrow
        return self._dtypes[weights]


def _converted(values: NDArray[Any], dtype: str) -> NDArray[Any] | None:
    """None if that would change a value."""
    if values.dtype == DTYPES[dtype]:
        return values
    wide = widen(values)
    if dtype == "F32":
        return wide
    with np.errstate(over="ignore"):
        narrow = (wide.view(np.uint32) >> 16 if dtype == "BF16" else wide).astype(DTYPES[dtype])
    return narrow if np.array_equal(widen(narrow), wide) else None


def _fill(matrix: Matrix, weights: Weights, dtype: str, each: Callable[..., Any]) -> None:
    rows = max(1, _CHUNK_BYTES // (weights.inputs * DTYPES[dtype].itemsize * _native.LANES))
    rows *= _native.LANES
    whole = [tensor.read().T for tensor in weights.tensors if weights.transposed]

    def fill(first: int) -> None:
        parts: list[NDArray[Any]] = []
        offset = 0
        for index, tensor in enumerate(weights.tensors):
            height = tensor.shape[weights.transposed]
            begin, end = max(first - offset, 0), min(first + rows - offset, height)
            if begin < end:
                part = whole[index][begin:end] if whole else tensor.read(begin, end)
                if (converted := _converted(part, dtype)) is None:
                    raise _InexactError
                parts.append(converted.reshape(end - begin, -1))
            offset += height
        chunk = np.ascontiguousarray(parts[0] if len(parts) == 1 else np.concatenate(parts))
        matrix.fill(first, _STORED[dtype], chunk.view(np.uint8))

    list(each(fill, range(0, weights.outputs, rows)))
