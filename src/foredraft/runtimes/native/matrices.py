"""Reads weights into the core's matrices, in the format asked for or the smallest exact one."""

from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from foredraft import _native
from foredraft._native import Format, Matrix
from foredraft.hub.tensors import Tensor, widen
from foredraft.runtimes.native.graph import Weights

_CHUNK_BYTES = 1 << 22
_SAMPLED_ROWS = 4


class _InexactError(Exception):
    """A later row needs more bits than the sampled ones did."""


class MatrixLoader:
    def __init__(self, asked: str, requantize: bool) -> None:
        """Without `requantize`, tensors that are stored quantized keep their format."""
        self.quantizes = asked != "stored"
        self._asked, self._requantize = asked, requantize
        self._exact_formats: dict[Weights, Format] = {}

    def size(self, weights: Weights) -> int:
        return _bytes(self._format(weights), weights)

    def load(
        self,
        weights: Weights,
        runtime: _native.Runtime,
        channel_scales: Sequence[float],
        readers: Executor,
    ) -> Matrix:
        format = self._format(weights)
        matrix = Matrix(runtime, format, weights.outputs, weights.inputs, channel_scales)
        try:
            _fill(matrix, weights, self._exact_format(weights), readers)
        except _InexactError:
            self._exact_formats[weights] = Format.f32
            return self.load(weights, runtime, channel_scales, readers)
        return matrix

    def _format(self, weights: Weights) -> Format:
        exact = self._exact_format(weights)
        if not self.quantizes:
            return exact
        # Errors in the embedding and the head go straight into the logits.
        asked = Format.int8 if weights.table else Format[self._asked]
        if not weights.tensors[0].is_quantized:
            return asked
        smaller = _bytes(asked, weights) < _bytes(exact, weights)
        return asked if self._requantize and smaller else exact

    def _exact_format(self, weights: Weights) -> Format:
        if weights not in self._exact_formats:
            self._exact_formats[weights] = self._find_exact_format(weights)
        return self._exact_formats[weights]

    def _find_exact_format(self, weights: Weights) -> Format:
        first = weights.tensors[0]
        if weights.transposed and first.is_quantized:  # Its blocks run along the outputs.
            return Format.f32
        if first.format != Format.f32 and all(t.dtype == first.dtype for t in weights.tensors):
            return first.format
        if self.quantizes:
            return Format.f32
        # Many float32 checkpoints were widened from 16 bits, and can be narrowed with no loss.
        samples = [t.values(0, min(_SAMPLED_ROWS, t.shape[0])) for t in weights.tensors]
        for narrow in (Format.bf16, Format.f16):
            if all(_encoded(sample, narrow) is not None for sample in samples):
                return narrow
        return Format.f32


def _bytes(format: Format, weights: Weights) -> int:
    return Matrix.bytes_for(format, weights.outputs, weights.inputs)


def _encoded(values: NDArray[np.float32], format: Format) -> NDArray[np.uint8] | None:
    """As rows of a float format. None if that would change a value."""
    if format == Format.f32:
        return values.view(np.uint8)
    if format == Format.bf16:
        rows = (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    else:
        with np.errstate(over="ignore"):
            rows = values.astype(np.float16).view(np.uint8)
    return rows if np.array_equal(widen(rows, format), values) else None


def _read_as(tensor: Tensor, format: Format, first: int, end: int) -> NDArray[np.uint8]:
    if tensor.format == format:
        return tensor.read(first, end)
    if (rows := _encoded(tensor.values(first, end), format)) is None:
        raise _InexactError
    return rows


def _fill(matrix: Matrix, weights: Weights, format: Format, readers: Executor) -> None:
    panel_bytes = _native.LANES * weights.inputs // format.stored_block * format.stored_block_bytes
    chunk_rows = max(1, _CHUNK_BYTES // panel_bytes) * _native.LANES
    transposed = [
        _read_as(tensor, format, 0, weights.inputs).view(f"u{format.stored_block_bytes}").T
        for tensor in weights.tensors
        if weights.transposed
    ]

    def fill(first: int) -> None:
        parts, offset = [], 0
        for index, tensor in enumerate(weights.tensors):
            height = tensor.shape[weights.transposed]
            begin, end = max(first - offset, 0), min(first + chunk_rows - offset, height)
            if begin < end and transposed:
                parts.append(np.ascontiguousarray(transposed[index][begin:end]).view(np.uint8))
            elif begin < end:
                parts.append(_read_as(tensor, format, begin, end))
            offset += height
        matrix.fill(first, format, parts[0] if len(parts) == 1 else np.concatenate(parts))

    list(readers.map(fill, range(0, weights.outputs, chunk_rows)))
