"""What a pass of n rows costs, here and now."""

import math

import numpy as np

MAX_GUESSES = 63

# The logarithm of the cost is estimated at these sizes, and interpolated between them.
_SIZES = np.array([1, 2, 3, 4, 6, 8, 10, 12, 14, 17, 24, 32, 64, 256])
_LOG_SIZES = np.log(_SIZES)
# Before any measurement: one read of the weights hides the arithmetic of 1 to 24 rows.
_KNEES = np.array([1, 2, 3, 4, 6, 8, 8, 12, 12, 16, 24])[:, None]
_CURVES = np.log1p((_SIZES / _KNEES) ** 4) / 4 + np.log1p(0.01 * np.minimum(_SIZES, 8))
_CURVES -= _CURVES[:, :1]
# Beyond what the knee explains, neighbouring sizes err together.
_SHAPE = np.cov(_CURVES.T) + 0.15**2 * np.exp(-np.abs(_LOG_SIZES[:, None] - _LOG_SIZES) / 1.5)
_NOISE_VARIANCE = 0.06**2
_TOO_FAST = 0.3
# Each pass, the machine's speed moves all sizes alike, and the shape much less.
_DRIFT = 0.03**2 + 0.0005 * _SHAPE


def _mixture(rows: int) -> list[float]:
    return [float(np.interp(math.log(rows), _LOG_SIZES, unit)) for unit in np.eye(len(_SIZES))]


_MIXTURES = np.array([_mixture(rows) for rows in range(1, _SIZES[-1] + 1)])  # [rows - 1, size]
_SPANS = np.arange(MAX_GUESSES + 1) - np.arange(MAX_GUESSES)[:, None]  # [from, to]
_PER_ROW = 1 / np.maximum(_SPANS, 1)
_BACKWARDS = np.where(_SPANS > 0, 0, np.inf)


class CostCurve:
    """A Kalman filter over pass times. It tells a slower machine from a dearer size, and a pass
    of one size informs the sizes near it, so no calibration run is needed."""

    def __init__(self) -> None:
        self.passes = 0
        self.since_single = math.inf  # Passes since one of a single row.
        self._mean = _CURVES.mean(axis=0)
        self._covariance = 1 + _SHAPE
        self._seconds = np.exp(_MIXTURES @ self._mean)

    def seconds(self, rows: int) -> float:
        known = min(rows, len(self._seconds))
        return float(self._seconds[known - 1]) * rows / known

    def margins(self, rows: int) -> list[float]:
        """Entry n is the least cost a row of going beyond `rows` + n rows, by any number."""
        if rows + MAX_GUESSES <= len(self._seconds):
            costs = self._seconds[rows - 1 : rows + MAX_GUESSES]
        else:
            costs = np.array([self.seconds(rows + n) for n in range(MAX_GUESSES + 1)])
        slopes = (costs - costs[:-1, None]) * _PER_ROW + _BACKWARDS
        return list(slopes.min(axis=1).tolist())

    def record(self, rows: int, seconds: float) -> None:
        self.since_single = 0 if rows == 1 else self.since_single + 1
        known = min(rows, len(self._seconds))
        mixture = _MIXTURES[known - 1]
        surprise = math.log(max(seconds, 1e-9) * known / rows) - mixture @ self._mean
        self._covariance += _DRIFT
        if not self.passes:
            self._mean += surprise
            surprise = 0.0
        elif surprise < -_TOO_FAST - 2.5 * math.sqrt(mixture @ self._covariance @ mixture):
            # No accident makes a pass fast, so the earlier ones were held up.
            self._covariance += surprise**2
        self.passes += 1
        shared = self._covariance @ mixture
        variance = mixture @ shared + _NOISE_VARIANCE
        limit = 2.5 * math.sqrt(variance)  # One pass that lost its core proves little.
        self._mean += shared * (max(-limit, min(surprise, limit)) / variance)
        self._covariance -= shared[:, None] * (shared / variance)
        self._seconds = np.maximum.accumulate(np.exp(_MIXTURES @ self._mean))
