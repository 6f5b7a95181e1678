"""What files and arrays have in common: blocks of samples, made mono at the model's rate."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Protocol

import av
import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]

RATES = range(1_000, 1_000_001)  # Samples a second. Anything else is a mistake or a bad header.


class Recording(Protocol):
    """Audio that has passed the checks that need no decoding."""

    seconds: float

    def blocks(self, rate: int) -> Iterator[Samples]:
        """All of it, in short mono blocks."""


def resampled(blocks: Iterable[tuple[Samples, int]], rate: int) -> Iterator[Samples]:
    """Each block comes with its own rate, since that changes where files were joined."""
    for given, run in groupby(blocks, key=lambda block: block[1]):
        resampler = av.AudioResampler("flt", "mono", rate)
        for frame in chain((_frame(samples, given) for samples, _ in run if len(samples)), [None]):
            for converted in resampler.resample(frame):
                yield converted.to_ndarray()[0].astype(np.float32, copy=False)


def _frame(samples: Samples, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = rate
    return frame
