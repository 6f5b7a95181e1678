"""The operations that an architecture is written in. Building a graph loads no weights."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from typing import Literal, Protocol

import numpy as np

from foredraft import _native
from foredraft._native import Activation, Operation
from foredraft.core.errors import ModelError, UnsupportedError, shown
from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.tensors import HEAD, STORED_FORMATS, Tensor, same_values

_MAX_NODES = 100_000
_ACTIVATIONS = {
    "silu": Activation.silu,
    "swish": Activation.silu,
    "gelu": Activation.gelu,
    "gelu_new": Activation.gelu_tanh,
    "gelu_fast": Activation.gelu_tanh,
    "gelu_pytorch_tanh": Activation.gelu_tanh,
    "relu": Activation.relu,
}


@dataclass(frozen=True)
class Value:
    index: int
    width: int


@dataclass(frozen=True)
class Weights:
    """Tensors stacked into one matrix."""

    tensors: tuple[Tensor, ...]
    outputs: int
    inputs: int
    transposed: bool = False  # Stored as [inputs, outputs].
    table: bool = False  # It has a row for each token or position.


class MatrixOf(Protocol):
    def __call__(self, weights: Weights, /) -> _native.Matrix: ...


@dataclass(frozen=True)
class Node:
    make: Callable[[MatrixOf], Operation]
    inputs: tuple[Value, ...]


@dataclass(frozen=True)
class Unfold:
    """Puts a window of neighbouring frames side by side, so that a convolution is a product."""

    window: int = 1
    stride: int = 1


@dataclass(frozen=True)
class Sublayer:
    """What is added to the residual stream between two values."""

    kind: Literal["attention", "mlp"]
    before: Value
    after: Value


class Graph:
    """Checks each tensor that a description names against the shape that the config implies."""

    def __init__(self, checkpoint: Checkpoint, prefixes: Sequence[str], context: int) -> None:
        if context < 1:
            raise ValueError(f"its context holds {context} tokens")
        self.context = context
        self.nodes: list[Node] = []
        self.weights: set[Weights] = set()
        self.tensors: list[Tensor] = []  # All that it names, in order.
        self.sublayers: list[Sublayer] = []
        self.taps: dict[str, Value] = {}
        self.feature_width = 0  # Of the features that it reads for each token.
        self.unfold = Unfold()  # Of those features.
        self._attended = False  # Since the last sublayer.
        self._checkpoint = checkpoint
        self._prefixes = [*prefixes, ""]  # A checkpoint of the bare model has none.

    def unsupported(self, setting: str, value: object) -> ModelError:
        return UnsupportedError(
            f"{self._checkpoint.name} sets {setting} to {shown(value)}, which the native runtime "
            "does not implement."
        )

    def first_of(self, *names: str) -> str | None:
        """Tied tensors are saved once, under any of their names."""
        return next((name for name in names if self._find(name)), None)

    def tap(self, name: str, x: Value) -> Value:
        """Lets a pass return `x` as a hidden state. `HiddenStateModel.layers` lists the names."""
        self.taps[name] = x
        return x

    def table(self, name: str, rows: int, width: int) -> Weights:
        return self._keep(Weights((self._tensor(name, rows, width),), rows, width, table=True))

    def embedding(self, name: str, rows: int, width: int, tied: bool) -> Weights:
        """A tied table is saved once, and some tools keep the head's name for it."""
        if tied and self._find(name) is None and self._find(HEAD):
            name = HEAD
        return self.table(name, rows, width)

    def embed(self, table: Weights) -> Value:
        return self._add(table.inputs, lambda matrix: _native.embed_tokens(matrix(table)))

    def features(self, width: int) -> Value:
        """A vector for each token: an encoder's previous stage, or another model's hidden state."""
        self.feature_width = width
        return self._add(width, lambda _: _native.read_features(width))

    def convolve_features(
        self, name: str, inputs: int, outputs: int, window: int, stride: int
    ) -> Value:
        """A padded convolution over the input features."""
        self.unfold = Unfold(window, stride)
        x = self.features(inputs * window)
        weights = Weights(
            (self._tensor(f"{name}.weight", outputs, inputs, window),), outputs, x.width
        )
        return self._product(x, weights, [self._tensor(f"{name}.bias", outputs)], None)

    def add_positions(self, x: Value, table: Weights, offset: int = 0) -> Value:
        return self._add(x.width, lambda matrix: _native.add_positions(matrix(table), offset), x)

    def rotary_angles(self, frequencies: list[float], amplitude: float) -> Value:
        return self._add(
            2 * len(frequencies), lambda _: _native.rotary_angles(frequencies, amplitude)
        )

    def rms_norm(self, x: Value, name: str, epsilon: float, offset: float = 0) -> Value:
        """`offset` is added to the stored weight."""
        return self._norm(x, name, epsilon, centre=False, offset=offset)

    def head_norm(
        self, x: Value, heads: Mapping[str, int], dim: int, epsilon: float, offset: float = 0
    ) -> Value:
        """RMS norm of the leading heads: by the name of each weight and its count of heads."""
        weights = [
            self._tensor(f"{n}.weight", dim) for n, count in heads.items() for _ in range(count)
        ]
        return self._add(
            x.width,
            lambda _: _native.normalize_heads(_floats(weights, offset), dim, x.width, epsilon),
            x,
        )

    def scale(self, x: Value, factor: float) -> Value:
        return self._add(x.width, lambda _: _native.scale(x.width, factor), x)

    def add(self, stream: Value, y: Value) -> Value:
        return self._sublayer(stream, self._add(y.width, lambda _: _native.add(y.width), stream, y))

    def concatenate(self, left: Value, right: Value) -> Value:
        width = left.width + right.width
        return self._add(width, lambda _: _native.concatenate(left.width, right.width), left, right)

    def soft_cap(self, x: Value, cap: float | None) -> Value:
        return x if cap is None else self._add(x.width, lambda _: _native.soft_cap(x.width, cap), x)

    def layer_norm(self, x: Value, name: str, epsilon: float) -> Value:
        return self._norm(x, name, epsilon, centre=True)

    def linear(
        self,
        x: Value,
        layers: Mapping[str, int],
        *,
        bias: bool = False,
        transposed: bool = False,
        plus: Value | None = None,
        unbiased: str | None = None,
    ) -> Value:
        """Several layers, by name and width, side by side in one product. One may lack its bias."""
        tensors = {
            name: self._tensor(
                f"{name}.weight", *((x.width, width) if transposed else (width, x.width))
            )
            for name, width in layers.items()
        }
        biases = {
            name: width if name == unbiased else self._tensor(f"{name}.bias", width)
            for name, width in layers.items()
            if bias
        }

        def product(names: Sequence[str], plus: Value | None = None) -> Value:
            outputs = sum(layers[name] for name in names)
            weights = Weights(tuple(tensors[name] for name in names), outputs, x.width, transposed)
            return self._product(x, weights, [biases[name] for name in names if bias], plus)

        # A matrix has one format. Floats can be widened to a common one, but blocks cannot.
        runs = groupby(layers, lambda name: tensors[name].is_quantized and tensors[name].dtype)
        first, *others = (list(names) for _, names in runs)
        if not others:
            return product(first, plus)
        y = reduce(self.concatenate, map(product, [first, *others]))
        return self.add(plus, y) if plus else y

    def head(self, x: Value, embedding: Weights, tied: bool, bias: str = "") -> Value:
        """`bias` names a row that a checkpoint may hold. It may also repeat a tied table."""
        biases = [self._tensor(bias, 1, embedding.outputs)] if self._find(bias) else []
        [table], stored = embedding.tensors, self._find(HEAD)
        if tied and (stored is None or same_values(self._tensor(HEAD, *table.shape), table)):
            return self._product(x, embedding, biases, None)
        return self._product(x, self.table(HEAD, embedding.outputs, x.width), biases, None)

    def activate(self, x: Value, name: str, *, gated: bool = False) -> Value:
        if name not in _ACTIVATIONS:
            raise self.unsupported("the activation", name)
        width = x.width // 2 if gated else x.width
        return self._add(width, lambda _: _native.activate(_ACTIVATIONS[name], width, gated), x)

    def attention(
        self,
        qkv: Value,
        heads: int,
        kv_heads: int,
        scale: float,
        angles: Value | None = None,
        window: int | None = None,
        cap: float | None = None,
        causal: bool = True,
        bias: tuple[str, int, Sequence[int]] | None = None,
    ) -> Value:
        """`bias` is a table's name, its rows, and the row for each relative position in turn."""
        dim, rotated = qkv.width // (heads + 2 * kv_heads), angles.width if angles else 0
        table = self._tensor(bias[0], bias[1], heads) if bias else None
        self._attended = True

        def make(_: MatrixOf) -> Operation:
            terms = table.values()[list(bias[2])].T.ravel().tolist() if bias and table else []
            return _native.attention(
                heads, kv_heads, dim, scale, rotated, window or 0, cap or 0, causal, terms
            )

        return self._add(heads * dim, make, qkv, angles)

    def write_cross_kv(self, kv: Value, heads: int) -> None:
        """Caches one layer's keys and values for a decoder's cross-attention."""
        self._add(1, lambda _: _native.write_cross_kv(heads, kv.width // (2 * heads)), kv)

    def cross_attention(self, q: Value, heads: int, scale: float, layer: int) -> Value:
        self._attended = True
        dim = q.width // heads
        return self._add(q.width, lambda _: _native.cross_attention(heads, dim, scale, layer), q)

    def _norm(self, x: Value, name: str, epsilon: float, centre: bool, offset: float = 0) -> Value:
        if not epsilon >= 0:
            raise ValueError(f"the epsilon of {name} is {epsilon}")
        weight = [self._tensor(f"{name}.weight", x.width)]
        bias = [self._tensor(f"{name}.bias", x.width)] if centre else []
        return self._add(
            x.width,
            lambda _: _native.normalize(_floats(weight, offset), _floats(bias), epsilon, centre),
            x,
        )

    def _product(
        self, x: Value, weights: Weights, biases: Sequence[Tensor | int], plus: Value | None
    ) -> Value:
        self._keep(weights)
        product = self._add(
            weights.outputs,
            lambda matrix: _native.linear(matrix(weights), _floats(biases), plus is not None),
            x,
            plus,
        )
        return self._sublayer(plus, product) if plus else product

    def _sublayer(self, before: Value, after: Value) -> Value:
        self.sublayers.append(Sublayer("attention" if self._attended else "mlp", before, after))
        self._attended = False
        return after

    def _keep(self, weights: Weights) -> Weights:
        self.weights.add(weights)
        return weights

    def _add(
        self, width: int, make: Callable[[MatrixOf], Operation], *inputs: Value | None
    ) -> Value:
        if len(self.nodes) >= _MAX_NODES:
            raise ValueError("it has too many layers")
        self.nodes.append(Node(make, tuple(value for value in inputs if value is not None)))
        return Value(len(self.nodes) - 1, width)

    def _find(self, name: str) -> Tensor | None:
        return self._checkpoint.find_tensor([prefix + name for prefix in self._prefixes])

    def _tensor(self, name: str, *shape: int) -> Tensor:
        names = [prefix + name for prefix in self._prefixes]
        tensor = self._checkpoint.require_tensor(names, shape)
        if not tensor.is_readable:
            raise UnsupportedError(
                f"In {self._checkpoint.name}, {name} is stored as {tensor.dtype}, and the native "
                f"runtime reads only rows of whole blocks of {', '.join(STORED_FORMATS)}."
            )
        self.tensors.append(tensor)
        return tensor


@dataclass(frozen=True)
class EncoderDecoder:
    encoder: Sequence[Graph]  # Stages. Each reads the output of the one before as features.
    settings: tuple[object, ...]  # With its tensors, all that decides what the encoder computes.
    cross_kv: Graph  # From the encoder's output to the keys and values of cross-attention.
    decoder: Graph


def _floats(parts: Iterable[Tensor | int], offset: float = 0) -> list[float]:
    """An integer stands for that many zeros."""
    rows = (np.zeros(p) if isinstance(p, int) else p.values().ravel() + offset for p in parts)
    return [value for row in rows for value in row.tolist()]
