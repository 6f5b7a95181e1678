"""Which tensors make up each matrix of a graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foredraft import _native
from foredraft.hub.lora import LowRank
from foredraft.hub.tensors import Tensor, narrow
from foredraft.hub.views import View

_EXPERT_ROWS = 2 * _native.LANES  # Each expert's rows are padded to a multiple of this.


@dataclass(frozen=True)
class Weights:
    """Tensors stacked into one matrix."""

    tensors: tuple[Tensor, ...]
    table: bool = False  # It has a row for each token or position.
    exact: bool = False  # It is small and sensitive, so it is never quantized.
    calibrated: bool = True  # Whether it multiplies the first input of its operation.
    chosen: int = 0  # If each tensor is an expert's, how many of them a token reads.

    @property
    def inputs(self) -> int:
        return self.tensors[0].row_length

    @property
    def outputs(self) -> int:
        if self.chosen:
            return len(self.tensors) * self.expert_rows
        return sum(tensor.shape[0] for tensor in self.tensors)

    @property
    def expert_rows(self) -> int:
        return -(-self.tensors[0].shape[0] // _EXPERT_ROWS) * _EXPERT_ROWS

    @property
    def share(self) -> float:
        """Of it that a pass of one token reads."""
        return self.chosen / len(self.tensors) if self.chosen else 1

    def runs(self) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """The tensors that follow each other without padding, and the row at which they start."""
        if self.chosen:
            yield from ((i * self.expert_rows, [each]) for i, each in enumerate(self.tensors))
        else:
            yield 0, self.tensors


@dataclass(frozen=True)
class _Placed(View):
    """Its source times `scale`, from column `first` on, with zeros around it."""

    first: int
    scale: float

    def _rows(self, first: int, end: int) -> NDArray[np.uint8]:
        rows = np.zeros((end - first, self.shape[1]), np.float32)
        if self.scale:
            columns = slice(self.first, self.first + self.source.shape[1])
            rows[:, columns] = self.source.values(first, end) * self.scale
        return narrow(rows, self.format)


def low_rank_weights(layers: Sequence[tuple[int, LowRank | None]]) -> tuple[Weights, Weights]:
    """Two matrices in a row that add the changes of several layers, given with their widths."""
    down = Weights(tuple(change.down for _, change in layers if change), exact=True)
    ups, first = [], 0
    for width, change in layers:
        source, scale = (change.up, change.scale) if change else (down.tensors[0], 0)
        ups.append(_Placed.of(source, (width, down.outputs), "F32", first=first, scale=scale))
        first += change.rank if change else 0
    return down, Weights(tuple(ups), exact=True)
