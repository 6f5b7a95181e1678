"""Learns how long a pass of n tokens takes, here and now."""

import math

import numpy as np
from numpy.typing import NDArray

from foredraft.control.tuning import Tuning
from foredraft.core.contracts import ExpertReads

# The logarithm of the time is estimated at these sizes, and interpolated between them.
_SIZES = np.array([1, 2, 3, 4, 6, 8, 10, 12, 14, 17, 24, 32, 64, 256])
_LOG_SIZES = np.log(_SIZES)
# The prior is a set of rooflines: one read of the weights hides the arithmetic of 1 to 24 tokens.
_KNEES = np.array([1, 2, 3, 4, 6, 8, 8, 12, 12, 16, 24])[:, None]
# Neighbouring tokens choose similar experts, so n of them read what n to such a power would alone.
_INDEPENDENCE = np.array([0.6, 0.8, 1.0])[:, None, None]
_NEARNESS = np.exp(-np.abs(_LOG_SIZES[:, None] - _LOG_SIZES) / 1.5)
_NOISE_VARIANCE = 0.06**2
_MIXTURES = np.array(  # [tokens - 1, size]
    [
        np.interp(np.log(np.arange(1, _SIZES[-1] + 1)), _LOG_SIZES, unit)
        for unit in np.eye(len(_SIZES))
    ]
).T


def _prior_curves(experts: ExpertReads | None) -> NDArray[np.float64]:
    reads = experts.relative_bytes(_SIZES**_INDEPENDENCE) if experts else np.ones(1)
    curves = np.log(reads**4 + (_SIZES / _KNEES) ** 4).reshape(-1, len(_SIZES)) / 4
    curves += np.log1p(0.01 * np.minimum(_SIZES, 8))
    return np.asarray(curves - curves[:, :1])


class CostCurve:
    """A Kalman filter over pass times. It tells a slower machine from a costlier size, and a pass
    of one size informs the sizes near it, so no calibration run is needed."""

    def __init__(self, tuning: Tuning, experts: ExpertReads | None = None) -> None:
        self.passes = 0
        curves = _prior_curves(experts)
        self._tuning = tuning
        # Beyond what the roofline explains, neighbouring sizes err together.
        shape = np.cov(curves.T) + tuning.shape_noise**2 * _NEARNESS
        self._mean = curves.mean(axis=0)
        self._covariance = 1 + shape
        self._seconds = np.exp(_MIXTURES @ self._mean)

    def seconds(self, tokens: int) -> float:
        known = min(tokens, len(self._seconds))
        return float(self._seconds[known - 1]) * tokens / known

    def marginal_seconds(self, tokens: int, stride: int, count: int) -> NDArray[np.float64]:
        """The time that a token adds, in each of `count` further groups of `stride` tokens."""
        sizes = tokens + stride * np.arange(count + 1)
        known = np.minimum(sizes, len(self._seconds))
        seconds: NDArray[np.float64] = self._seconds[known - 1] * sizes / known
        return np.diff(seconds) / stride

    def record(self, tokens: int, seconds: float) -> None:
        known, limit = min(tokens, len(self._seconds)), self._tuning.outlier_limit
        mixture = _MIXTURES[known - 1]
        error = math.log(max(seconds, 1e-9) * known / tokens) - mixture @ self._mean
        self._covariance += self._tuning.drift**2  # The machine's speed moves all sizes alike.
        if not self.passes:
            self._mean += error
            error = 0.0
        elif error < -self._tuning.too_fast - 2.5 * math.sqrt(mixture @ self._covariance @ mixture):
            # No accident makes a pass fast, so the earlier ones were held up.
            self._covariance += error**2
        self.passes += 1
        shared = self._covariance @ mixture
        variance = mixture @ shared + _NOISE_VARIANCE
        bound = limit * math.sqrt(variance)  # One pass that lost its core proves little.
        self._mean += shared * (max(-bound, min(error, bound)) / variance)
        self._covariance -= shared[:, None] * (shared / variance)
        self._seconds = np.maximum.accumulate(np.exp(_MIXTURES @ self._mean))
