"""Audio that the caller has already decoded."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.core.errors import InputError, shown
from foredraft.speech.downmix import Downmix
from foredraft.speech.recording import RATES, Samples, resampled

DEFAULT_RATE = 16_000

_MAX_CHANNELS = 64
_MAX_PEAK = 16  # Filters and mixing overshoot 1, but only unscaled integers get this far.
_BLOCK = 1 << 14
_PCM = {"uint8": (128, 2**7), "int8": (0, 2**7), "int16": (0, 2**15), "int32": (0, 2**31)}


class AudioArray:
    def __init__(self, audio: object, sampling_rate: object = None) -> None:
        rate: Any = DEFAULT_RATE if sampling_rate is None else sampling_rate
        if not isinstance(rate, Real) or not RATES[0] <= float(rate) <= RATES[-1]:
            raise InputError(
                f"sampling_rate must be from {RATES[0]:,} to {RATES[-1]:,} samples a second, not "
                f"{shown(rate)}."
            )
        self._rate = round(float(rate))
        self._array = _by_channel(_numbers(audio))  # [samples, channels]
        self._zero, self._scale = _PCM.get(self._array.dtype.name, (0, 1))
        self.seconds = len(self._array) / self._rate
        if self._array.dtype.name not in _PCM:
            _require_scaled(self._array)

    def blocks(self, rate: int) -> Iterator[Samples]:
        downmix, starts = Downmix(), range(0, len(self._array), _BLOCK)
        parts = (self._array[at : at + _BLOCK].astype(np.float32) for at in starts)
        means = (downmix((part - self._zero) / self._scale, self._rate) for part in parts)
        return resampled(((mean, self._rate) for mean in means), rate)


def _numbers(audio: object) -> NDArray[Any]:
    try:
        array = np.asarray(audio)
    except (TypeError, ValueError, RuntimeError):  # Ragged lists, and tensors on a device.
        array = np.asarray(None)
    if not array.ndim or array.dtype.kind not in "fiu":
        raise InputError(
            f"audio must be one file's path or one array of samples in memory, not {shown(audio)}."
        )
    if not array.size:
        raise InputError("The audio array is empty. Give it at least one sample.")
    return array


def _by_channel(array: NDArray[Any]) -> NDArray[Any]:
    if array.size == max(array.shape):
        return array.reshape(-1, 1)
    if array.ndim != 2 or not min(array.shape) <= _MAX_CHANNELS < max(array.shape):
        raise InputError(
            f"An audio array of shape {array.shape} does not tell samples from channels. Give "
            f"one axis of samples, and at most one more of up to {_MAX_CHANNELS} channels."
        )
    return array if array.shape[0] > array.shape[1] else array.T


def _require_scaled(array: NDArray[Any]) -> None:
    hint = "Scale it to floats from -1 to 1, or give it the type of its PCM, such as int16."
    if array.dtype.kind != "f":
        raise InputError(f"An audio array of {array.dtype} has no known full scale. {hint}")
    peak = max(float(array.max()), -float(array.min()))
    if not np.isfinite(peak):
        raise InputError("The audio array holds NaN or infinity. Replace those samples.")
    if peak > _MAX_PEAK:
        raise InputError(f"The audio array reaches {peak:g}, where full scale is 1. {hint}")
