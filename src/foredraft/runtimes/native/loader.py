"""Builds a described model in the core, quantizing it if asked."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from foredraft import _native
from foredraft._native import Format, Matrix
from foredraft.core.contracts import EncoderInput
from foredraft.core.errors import ModelError, gist
from foredraft.core.pausing import completed
from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.tensors import same_values
from foredraft.hub.unused_layers import point_out_unused_layers
from foredraft.runtimes.native import calibration
from foredraft.runtimes.native.architectures import describe
from foredraft.runtimes.native.encoder import NativeEncoder, Reading, Rows, unfolded
from foredraft.runtimes.native.graph import EncoderDecoder, Graph, Weights
from foredraft.runtimes.native.matrices import Formats
from foredraft.runtimes.native.model import NativeModel, Reader

WEIGHT_FORMATS = ("stored", "int8", "int4")


class NativeLoader:
    """A model that has been checked against its checkpoint, but not read yet."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: str,
        draft: bool = False,
        target: "NativeLoader | None" = None,
    ) -> None:
        """A draft uses its target's encoder, once that is loaded, if its own is the same."""
        self.checkpoint, self._draft = checkpoint, draft
        self._formats = Formats(weights)
        described = describe(checkpoint)
        self.pair = described if isinstance(described, EncoderDecoder) else None
        self._decoder = described if isinstance(described, Graph) else described.decoder
        self._lender = target if target and _same_encoder(self.pair, target.pair) else None
        self.encoder: NativeEncoder | None = None
        graphs = [self._decoder]
        if self.pair:
            graphs += [self.pair.bridge, *(() if self._lender else self.pair.encoder)]
        self._graphs = graphs
        self._repeats_target = target is not None and target.checkpoint is checkpoint
        with self._explaining():
            self.bytes = sum(map(self._formats.size, {w for g in graphs for w in g.weights}))
        self.pass_bytes = sum(map(self._formats.size, self._decoder.weights))

    def load(
        self, runtime: _native.Runtime, advance: Callable[[int], None] = lambda size: None
    ) -> NativeModel:
        if not self._repeats_target:
            used = {tensor for graph in self._graphs for tensor in graph.tensors}
            stored = self.checkpoint.tensors
            names = [name for name, tensor in stored.items() if tensor in used]
            point_out_unused_layers(self.checkpoint.name, stored, names)
        with self._explaining(), ThreadPoolExecutor(runtime.threads) as readers:
            return self._build(_Builder(runtime, self._formats, readers, advance))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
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

    def _build(self, builder: "_Builder") -> NativeModel:
        quantized, graph = self._formats.quantized, self._decoder
        cache_format = Format.f16 if quantized else Format.f32
        tokens = calibration.sample_tokens(self.checkpoint) if quantized else []
        reader, recalling = self._reader(self.pair, builder, tokens) if self.pair else (None, None)
        program = builder.program(graph, tokens[: graph.context], recalling)
        residuals = [
            (each, sum(builder.sizes[each.before.index + 1 : each.after.index + 1]))
            for each in graph.sublayers
        ]
        vocabulary = self.checkpoint.config.vocab_size
        return NativeModel(
            program, cache_format, vocabulary, graph.context, self.pass_bytes, residuals, reader
        )

    def _reader(
        self, pair: EncoderDecoder, builder: "_Builder", tokens: list[int]
    ) -> tuple[Reader, _native.Cache | None]:
        """And, if there is a sample, a cache that recalls it for the decoder's calibration."""
        checkpoint = self.checkpoint
        encoder = self._lender.encoder if self._lender else NativeEncoder(checkpoint, self._draft)
        assert encoder is not None, "the target is loaded first"
        self.encoder = encoder

        def sample() -> Reading:
            if not tokens:
                return ()
            if checkpoint.kind == "speech":
                return completed(encoder.run(calibration.sample_sound(checkpoint), brief=True))
            return completed(
                encoder.run(EncoderInput(tokens[: checkpoint.source_limit]), brief=True)
            )

        for stage in () if self._lender else pair.encoder:
            encoder.add(builder.program(stage, sample()), stage.unfolding)
        reader = Reader(encoder, builder.program(pair.bridge, rows := sample()))
        if not isinstance(rows, np.ndarray):
            return reader, None
        recalling = reader.bridge.new_cache(Format.f16)
        return reader, completed(reader.attach(rows, recalling, Format.f16))


@dataclass
class _Builder:
    """Makes programs that share their matrices."""

    runtime: _native.Runtime
    formats: Formats
    readers: Executor
    advance: Callable[[int], None]
    matrices: dict[Weights, Matrix] = field(default_factory=dict)
    sizes: list[int] = field(default_factory=list)  # The bytes that each step last built reads.

    def program(
        self, graph: Graph, sample: Reading, recalling: _native.Cache | None = None
    ) -> _native.Program:
        """A sample runs through each layer as that is built, and shows what to emphasise in the
        next."""
        program = _native.Program(self.runtime, graph.context)
        tokens, rows = unfolded(sample, graph.unfolding)
        last_reader = {value.index: i for i, s in enumerate(graph.steps) for value in s.inputs}
        live: dict[int, Rows] = {}
        inputs: Sequence[Rows] = ()
        self.sizes = [0] * len(graph.steps)

        def matrix(weights: Weights) -> Matrix:
            if weights not in self.matrices:
                emphasis = calibration.emphasis(inputs[0]) if inputs and not weights.table else []
                self.matrices[weights] = self.formats.read(
                    weights, self.runtime, emphasis, self.readers
                )
                self.advance(self.formats.size(weights))
            self.sizes[index] = self.formats.size(weights)
            return self.matrices[weights]

        for index, step in enumerate(graph.steps):
            inputs = [live[value.index] for value in step.inputs] if live else ()
            operation = step.make(matrix)
            program.add(operation, [value.index for value in step.inputs])
            if not tokens or graph.weights <= self.matrices.keys():
                live = {}
            elif rows is not None and index == 0:
                live[0] = rows
            else:
                live[index] = _native.evaluate(self.runtime, operation, tokens, inputs, recalling)
                live = {i: values for i, values in live.items() if last_reader.get(i, i) > index}
        return program


def _same_encoder(ours: EncoderDecoder | None, theirs: EncoderDecoder | None) -> bool:
    if ours is None or theirs is None or ours.settings != theirs.settings:
        return False
    a, b = ([t for stage in pair.encoder for t in stage.tensors] for pair in (ours, theirs))
    return [t.shape for t in a] == [t.shape for t in b] and all(map(same_values, a, b))
