"""Reads a described model into the core's layout, quantizing it if asked."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft import _native
from foredraft._native import Format, Matrix
from foredraft.core.errors import ModelError, gist
from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.tensors import DTYPES, widen
from foredraft.runtimes.native.architectures import describe
from foredraft.runtimes.native.graph import Weights
from foredraft.runtimes.native.model import NativeModel

WEIGHT_FORMATS = ("stored", "int8", "int4")
_STORED = {"F32": Format.f32, "F16": Format.f16, "BF16": Format.bf16}
_CHUNK_BYTES = 1 << 22

Activations = NDArray[np.float32]  # [tokens, width]


class Plan:
    """A model that has been checked against its checkpoint, but not read yet."""

    def __init__(self, checkpoint: Checkpoint, weights: str) -> None:
        self.checkpoint = checkpoint
        self._weights = weights
        self._graph = describe(checkpoint)
        self.bytes = sum(self._size(weights) for weights in self._graph.weights)

    def load(
        self,
        runtime: _native.Runtime,
        sample: Sequence[int] = (),
        advance: Callable[[int], None] = lambda size: None,
    ) -> NativeModel:
        """`sample` is some ordinary text. When quantizing, it runs through each layer as that is
        built, and shows which inputs of the next one need precision most."""
        try:
            with ThreadPoolExecutor(runtime.threads) as readers:
                return self._build(runtime, sample, advance, readers)
        except MemoryError as error:
            raise ModelError(
                f"Memory ran out while loading {self.checkpoint.name}. Free some, or use int8 or "
                "int4 weights."
            ) from error
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"The config.json of {self.checkpoint.name} describes a model that cannot be "
                f"built: {gist(error)}. Restore the original."
            ) from error

    def _build(
        self,
        runtime: _native.Runtime,
        sample: Sequence[int],
        advance: Callable[[int], None],
        readers: Executor,
    ) -> NativeModel:
        graph, quantized = self._graph, self._weights != "stored"
        vocabulary = self.checkpoint.config.vocab_size
        sample = [token for token in sample if token < vocabulary][: graph.context]
        program = _native.Program(runtime, graph.context)
        matrices: dict[Weights, Matrix] = {}
        last_reader = {value.index: i for i, s in enumerate(graph.steps) for value in s.inputs}
        live: dict[int, Activations] = {}
        inputs: list[Activations] = []

        def matrix(weights: Weights) -> Matrix:
            if weights not in matrices:
                emphasis = _emphasis(inputs[0]) if inputs and not weights.table else []
                shape = weights.outputs, weights.inputs
                matrices[weights] = Matrix(runtime, self._format(weights), *shape, emphasis)
                _fill(matrices[weights], weights, readers)
                advance(self._size(weights))
            return matrices[weights]

        for index, step in enumerate(graph.steps):
            inputs = [live[value.index] for value in step.inputs] if live else []
            operation = step.make(matrix)
            program.add(operation, [value.index for value in step.inputs])
            if quantized and sample and len(matrices) < len(graph.weights):
                live[index] = _native.evaluate(runtime, operation, sample, inputs)
                live = {i: values for i, values in live.items() if last_reader.get(i, i) > index}
            else:
                live = {}
        cache_format = Format.f16 if quantized else Format.f32
        return NativeModel(program, cache_format, vocabulary, graph.context, self.bytes)

    def _format(self, weights: Weights) -> Format:
        if self._weights == "stored":
            return _STORED[_common_dtype(weights)]
        # Errors in the embedding and the head go straight into the logits.
        return Format.int8 if weights.table else Format[self._weights]

    def _size(self, weights: Weights) -> int:
        return Matrix.bytes_for(self._format(weights), weights.outputs, weights.inputs)


def _emphasis(inputs: Activations) -> list[float]:
    """The root of each input's typical size, as in AWQ (Lin et al. 2023)."""
    sizes = np.sqrt(np.mean(np.square(inputs, dtype=np.float64), axis=0))
    if not np.isfinite(sizes).all() or (typical := np.median(sizes)) == 0:
        return []
    return list(np.sqrt(np.clip(sizes / typical, 0.5, 1e3)).tolist())


def _common_dtype(weights: Weights) -> str:
    dtypes = {tensor.dtype for tensor in weights.tensors}
    return dtypes.pop() if len(dtypes) == 1 else "F32"


def _fill(matrix: Matrix, weights: Weights, readers: Executor) -> None:
    dtype = _common_dtype(weights)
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
                parts.append(part if tensor.dtype == dtype else widen(part))
            offset += height
        chunk = np.ascontiguousarray(parts[0] if len(parts) == 1 else np.concatenate(parts))
        matrix.fill(first, _STORED[dtype], chunk.view(np.uint8))

    list(readers.map(fill, range(0, weights.outputs, rows)))
