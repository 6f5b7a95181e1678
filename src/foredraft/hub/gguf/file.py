"""The header of one GGUF file, with every count, size and offset checked against the file."""

import math
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from foredraft.core.errors import ModelError, gist, shown
from foredraft.hub.tensors import STORED_FORMATS, Tensor, damaged_file
from foredraft.hub.views import View

MAGIC = b"GGUF"

_MAX_ENTRIES = 20_000  # Settings, and tensors.
_MAX_STRINGS = 4_000_000  # In all of a file's arrays.
_MAX_HEADER_BYTES = 200_000_000
_VERSIONS = (2, 3)
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class GgufFile:
    settings: dict[str, Any]
    tensors: dict[str, Tensor]


def read_file(path: Path) -> GgufFile:
    try:
        _check_start(path)
        reader = _Reader(path)
        settings = {name: _contents(field) for name, field in reader.fields.items()}
        size, start = len(reader.data), int(reader.data_offset)
        tensors = {field.name: _tensor(path, field, start, size) for field in reader.entries}
        if len(tensors) < len(reader.entries):
            raise ValueError("two tensors have one name")
    except PermissionError as error:
        raise ModelError(
            f"{path} cannot be read: {gist(error)}. Change its permissions."
        ) from error
    except (OSError, ValueError, LookupError, OverflowError, struct.error) as error:
        raise damaged_file(path, error) from error
    return GgufFile(settings, tensors)


@dataclass(frozen=True)
class _Blocks(Tensor):
    """Of a type that the core has no kernels for."""

    @property
    def is_quantized(self) -> bool:
        return True

    @property
    def row_bytes(self) -> int:
        block, block_bytes = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[self.dtype]]
        return self.row_length // block * block_bytes


@dataclass(frozen=True)
class Widened(View):
    """The exact values of such blocks."""

    def _rows(self, first: int, end: int) -> NDArray[np.uint8]:
        kind = GGMLQuantizationType[self.source.dtype]
        with np.errstate(all="ignore"):
            return np.asarray(gguf.dequantize(self.source.read(first, end), kind)).view(np.uint8)


class _Reader(gguf.GGUFReader):
    """The package's own reader trusts counts, and takes many seconds over a vocabulary."""

    entries: list[gguf.ReaderField]
    _strings = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require_within(offset + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        number, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
        kind, start = GGUFValueType(number), orig_offs + 12
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it nests arrays")
        if kind == GGUFValueType.STRING:
            values, end = self._string_array(start, count)
        else:
            values = self._get(start, self.gguf_scalar_to_np[kind], count)
            end = start + values.nbytes
        return end - orig_offs, [values], [0], [GGUFValueType.ARRAY, kind]

    def _string_array(self, at: int, count: int) -> tuple[Any, int]:
        self._strings += count
        if self._strings > _MAX_STRINGS:
            raise ValueError(f"its header claims {self._strings:,} strings")
        data = memoryview(self.data)[:_MAX_HEADER_BYTES]  # type: ignore[arg-type]
        starts, length_at, size = [at], _LENGTH.unpack_from, _LENGTH.size
        try:
            starts += [at := at + size + length_at(data, at)[0] for _ in range(count)]
        except (struct.error, OverflowError):
            at += size
        self._require_within(at)
        return _decoded(data, starts), at

    def _require_within(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError("its header runs past its end")
        if end > _MAX_HEADER_BYTES:
            raise ValueError(f"its header claims more than {_MAX_HEADER_BYTES:,} bytes")

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.entries = fields


def _decoded(data: memoryview, starts: list[int]) -> list[str]:
    """The strings between the offsets, each after its length. One call decodes them all."""
    text = np.frombuffer(data[starts[0] : starts[-1]], np.uint8).copy()
    lengths = np.array(starts[:-1], np.int64) - starts[0]
    for byte in range(_LENGTH.size):
        text[lengths + byte] = 0
    if len(text) - np.count_nonzero(text) == _LENGTH.size * len(lengths):  # No string has a NUL.
        return str(text.data, "utf-8", "replace").split("\0" * _LENGTH.size)[1:]
    return [str(data[a + _LENGTH.size : b], "utf-8", "replace") for a, b in pairwise(starts)]


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(24)
    if start[:4] != MAGIC[: len(start)]:
        raise ModelError(
            f"{path} is not a GGUF file: it starts with {shown(start)}. If a download gave a web "
            "page or a Git LFS pointer, download the file itself."
        )
    if len(start) < 24:
        raise ValueError("it ends too soon")
    version, *counts = struct.unpack("<IQQ", start[4:])
    if version not in _VERSIONS:
        kind = f"of version {version}" if version & 0xFFFF else "big-endian"
        raise ModelError(
            f"{path} is {kind}, and Foredraft reads little-endian GGUF of versions 2 and 3. "
            "Download or convert the model again."
        )
    if max(counts) > _MAX_ENTRIES:
        raise ValueError(f"its header claims {counts[0]:,} tensors and {counts[1]:,} settings")


def _contents(field: gguf.ReaderField) -> Any:
    """An array of numbers stays a NumPy array, since a list would take far more memory."""
    value: Any = field.parts[-1]
    if field.types[0] == GGUFValueType.STRING:
        return value.tobytes().decode(errors="replace")
    return value.copy() if field.types[0] == GGUFValueType.ARRAY else value.item()


def _tensor(path: Path, field: gguf.ReaderField, start: int, size: int) -> Tensor:
    *_, sizes, [number], [offset] = (part.tolist() for part in field.parts[3:])
    name, shape = shown(field.name), tuple(reversed(sizes))
    if not 0 < len(shape) <= 4 or 0 in shape:
        raise ValueError(f"{name} has the shape {shown(shape)}")
    if (kind := _readable_type(number)) is None:
        known = {each.value: each.name for each in GGMLQuantizationType}
        raise ModelError(
            f"In {path}, {name} has the type {known.get(number, number)}, which Foredraft cannot "
            "read. Use another quantization of the model, such as Q4_K_M or Q8_0."
        )
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if shape[-1] % block or (block > 1 and len(shape) == 1):
        raise ValueError(f"the rows of {name} are not whole blocks of {kind.name}")
    if (end := start + offset + math.prod(shape) // block * block_bytes) > size:
        raise ValueError(f"{name} ends at byte {end:,}, but it has only {size:,}")
    if kind.name in STORED_FORMATS:
        return Tensor(path, start + offset, kind.name, shape)
    return Widened.of(_Blocks(path, start + offset, kind.name, shape), dtype="F32")


def _readable_type(number: int) -> GGMLQuantizationType | None:
    try:
        kind = GGMLQuantizationType(number)
        if kind.name not in STORED_FORMATS:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (ValueError, LookupError, NotImplementedError):
        return None
    return kind
