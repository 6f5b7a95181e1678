"""Mixes channels to mono without letting them cancel each other."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.speech.recording import Samples

_MEMORY_SECONDS = 10.0
_CANCELLED = 0.25  # An average that keeps less of the power than this has an inverted channel.


class Downmix:
    """Averages the channels. FFmpeg's own downmix needs to know where each speaker stands.

    A miswired cable or a bad export inverts a channel, and the average is then silence. Such a
    channel is inverted again. Any other recording gets its plain average.
    """

    def __init__(self) -> None:
        self._products = np.zeros((0, 0))  # Of each pair of channels, summed over the recent past.

    def __call__(self, channels: NDArray[Any], rate: int) -> Samples:
        """From [samples, channels]."""
        count, width = channels.shape
        if width > 1 and count and np.isfinite(channels).all():
            centred = channels - channels.mean(axis=0, dtype=np.float64)
            past = self._products if len(self._products) == width else 0
            products = past * np.exp(-count / rate / _MEMORY_SECONDS) + centred.T @ centred
            self._products = products
            signs = np.where(products[products.diagonal().argmax()] < 0, -1, 1).astype(np.float32)
            if products.sum() < _CANCELLED * (signs @ products @ signs):
                channels = channels * (signs * signs[0])
        mono: Samples = channels.mean(axis=1, dtype=np.float32)
        return mono
