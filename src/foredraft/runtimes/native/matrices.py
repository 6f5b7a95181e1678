"""Reads weights into the core's matrices, in the format asked for or the smallest exact one."""

from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from foredraft import _native
from foredraft._native import Format, Matrix
from foredraft.hub.tensors import Tensor, narrow, widen
from foredraft.runtimes.native.weights import Weights

WEIGHT_FORMATS = ("stored", "int8", "int4", "int5")
BFLOAT16 = "bfloat16"  # In place of a weight format: weights and inputs are rounded to bfloat16.

_BF16_DOT = Format["bf16_dot"]
_CHUNK_BYTES = 1 << 22
_SAMPLED_ROWS = 4


class _InexactError(Exception):
    """A later row needs more bits than the sampled ones did."""


class MatrixLoader:
    def __init__(self, asked: str, requantize: bool) -> None:
        """Without `requantize`, tensors that are stored quantized keep their format."""
        self.quantizes = asked not in ("stored", BFLOAT16)
        self._asked, self._requantize = asked, requantize
        self._exact_formats: dict[Weights, Format] = {}

    def size(self, weights: Weights) -> int:
        return _bytes(self._format(weights), weights)

    def pass_size(self, weights: Weights) -> int:
        """The bytes that a pass of one token reads."""
        return round(self.size(weights) * weights.share)

    def needs_calibration(self, weights: Weights) -> bool:
        scaled = weights.calibrated and not weights.table
        return scaled and not self._format(weights).stored_block

    def load(
        self,
        weights: Weights,
        runtime: _native.Runtime,
        channel_scales: Sequence[float],
        readers: Executor,
    ) -> Matrix:
        format = self._format(weights)
        matrix = Matrix(runtime, format, weights.outputs, weights.inputs, channel_scales)
        with suppress(_InexactError):
            source = format if format == _BF16_DOT else self._exact_format(weights)
            _fill(matrix, weights, source, readers)
            return matrix
        del matrix
        self._exact_formats[weights] = Format.f32
        return self.load(weights, runtime, channel_scales, readers)

    def _format(self, weights: Weights) -> Format:
        if self._asked == BFLOAT16 and not (weights.exact or weights.tensors[0].is_quantized):
            return _BF16_DOT
        exact = self._exact_format(weights)
        if not self.quantizes or weights.exact:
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
        if first.format != Format.f32 and all(t.dtype == first.dtype for t in weights.tensors):
            return first.format
        if self.quantizes:
            return Format.f32
        # Many float32 checkpoints were widened from 16 bits, and can be narrowed with no loss.
        samples = [t.values(0, min(_SAMPLED_ROWS, t.shape[0])) for t in weights.tensors]
        for format in (Format.bf16, Format.f16):
            if all(_encoded(sample, format) is not None for sample in samples):
                return format
        return Format.f32


def _bytes(format: Format, weights: Weights) -> int:
    return Matrix.bytes_for(format, weights.outputs, weights.inputs)


def _encoded(values: NDArray[np.float32], format: Format) -> NDArray[np.uint8] | None:
    """As rows of a float format. None if that would change a value."""
    rows = narrow(values, format)
    return rows if format == Format.f32 or np.array_equal(widen(rows, format), values) else None


def _read_as(tensor: Tensor, format: Format, first: int, end: int) -> NDArray[np.uint8]:
    if tensor.format == (Format.bf16 if format == _BF16_DOT else format):
        return tensor.read(first, end)
    if format == _BF16_DOT:
        return narrow(tensor.values(first, end), Format.bf16)
    if (rows := _encoded(tensor.values(first, end), format)) is None:
        raise _InexactError
    return rows


def _fill(matrix: Matrix, weights: Weights, format: Format, readers: Executor) -> None:
    panel_bytes = _native.LANES * weights.inputs // format.stored_block * format.stored_block_bytes
    chunk_rows = max(1, _CHUNK_BYTES // panel_bytes) * _native.LANES

    def fill(start: int, tensors: Sequence[Tensor], first: int) -> None:
        parts, offset = [], 0
        for tensor in tensors:
            begin, end = max(first - offset, 0), min(first + chunk_rows - offset, tensor.shape[0])
            if begin < end:
                parts.append(_read_as(tensor, format, begin, end))
            offset += tensor.shape[0]
        matrix.fill(start + first, format, parts[0] if len(parts) == 1 else np.concatenate(parts))

    chunks = [
        (start, tensors, first)
        for start, tensors in weights.runs()
        for first in range(0, sum(tensor.shape[0] for tensor in tensors), chunk_rows)
    ]
    list(readers.map(lambda chunk: fill(*chunk), chunks))
