"""A low-rank first pass, which tells a draft model the rows of its output layer that it must read.

Each logit is estimated from a few combinations of the hidden state, and the groups of tokens with
the highest estimates are then scored exactly (SVD-softmax, Shim et al. 2017). Nothing depends on
how tokens are numbered, so it serves every language alike.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foredraft import _native
from foredraft._native import Format, Matrix, Operation
from foredraft.hub.tensors import Tensor, narrow
from foredraft.runtimes.native.encoder import Features

MIN_VOCABULARY = 16384  # A smaller output layer is read whole.
_GROUPS = 192  # Of 16 tokens, that are scored for each token of a pass.
_RANK_STEP, _MAX_RANK = 64, 384  # The rank is about a quarter of the hidden size.
_CHUNK_ROWS = 2048
_SAMPLED_ROWS, _SAMPLED_RUN = 4096, 16
_ITERATIONS = 3

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Shortlist:
    head: Tensor  # [vocabulary, width]

    @classmethod
    def of(cls, head: Tensor) -> "Shortlist | None":
        pays = head.shape[0] >= MIN_VOCABULARY and head.row_length >= 2 * _RANK_STEP
        return cls(head) if pays else None

    @property
    def rank(self) -> int:
        return min(max(round(self.head.row_length / 4 / _RANK_STEP), 1) * _RANK_STEP, _MAX_RANK)

    @property
    def bytes(self) -> int:
        down = Matrix.bytes_for(Format.bf16, self.rank, self.head.row_length)
        return down + Matrix.bytes_for(Format.int4, self.head.shape[0], self.rank)

    def before(
        self, product: Operation, runtime: _native.Runtime, sample: Features
    ) -> Operation | None:
        """`sample` has some of the hidden states that the output layer's `product` takes. It
        gives None if they, or the weights, are unfit to be factored."""
        vocabulary, width = self.head.shape[0], self.head.row_length
        starts = np.linspace(0, vocabulary - _SAMPLED_RUN, _SAMPLED_ROWS // _SAMPLED_RUN, dtype=int)
        rows = np.concatenate([self.head.values(at, at + _SAMPLED_RUN) for at in starts.tolist()])
        if not (np.isfinite(rows).all() and np.isfinite(sample).all() and len(sample) > 2):
            return None
        sample = sample[1:]  # The first token's is unlike all others.
        mean, mean_row = sample.mean(axis=0), rows.mean(axis=0)
        try:
            encode, decode = _factors(rows - mean_row, sample - mean, self.rank)
        except np.linalg.LinAlgError:
            return None

        down = Matrix(runtime, Format.bf16, self.rank, width, [])
        down.fill(0, Format.bf16, narrow(encode.T, Format.bf16))
        up = Matrix(runtime, Format.int4, vocabulary, self.rank, [])
        # The last column gives the bias: the logit at the mean, less what `up` adds there.
        columns = np.column_stack([decode, mean - decode @ (mean @ encode)])
        shift, bias = mean_row @ columns, []
        for first in range(0, vocabulary, _CHUNK_ROWS):
            part = self.head.values(first, min(first + _CHUNK_ROWS, vocabulary)) @ columns - shift
            up.fill(first, Format.f32, narrow(part[:, :-1], Format.f32))
            bias += part[:, -1].tolist()
        return _native.shortlisted(product, down, up, bias, _GROUPS)


def _factors(rows: Floats, states: Floats, rank: int) -> tuple[Floats, Floats]:
    """Two [width, rank] matrices. `states @ encode @ decode.T` keeps the most of their logits.

    The sample is small, so its covariance is averaged with its own diagonal. Subspace iteration
    finds the directions, and least squares the way back from them.
    """
    variances = np.square(states).mean(axis=0)[:, None]
    variances += 1e-3 * variances.mean()

    def covariance_times(x: Floats) -> Floats:
        return np.asarray(states.T @ (states @ x) / len(states) + variances * x)

    basis = np.random.default_rng(0).standard_normal((rows.shape[1], rank), np.float32)
    for _ in range(_ITERATIONS):
        basis = np.linalg.qr(rows.T @ (rows @ covariance_times(basis)))[0]
    inner = (basis.T @ covariance_times(basis)).astype(np.float64)
    encode = np.linalg.solve(np.linalg.cholesky(inner), basis.T).T.astype(np.float32)
    decode = covariance_times(encode)
    # Rounding does least harm where both sides share each direction's size equally.
    sizes = np.sqrt(np.linalg.norm(rows @ decode, axis=0)) + 1e-12
    return encode * sizes, decode / sizes
