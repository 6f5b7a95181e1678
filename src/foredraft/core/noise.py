"""Gumbel noise for each position of a text, which a thread can compute before it is needed."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import numpy as np

from foredraft import _native
from foredraft.core.draft import Logits

_LEAST_PREFETCHED = 32_000  # Tokens. Noise for fewer takes little longer than handing it over.
_PATIENCE_SECONDS = 0.1  # For the thread, which a forked child does not have.


class GumbelNoise:
    def __init__(
        self, stream: Callable[[int], np.random.Generator], vocabulary: int, temperature: float
    ) -> None:
        """`stream` gives a position's random numbers."""
        self._stream, self._vocabulary, self._temperature = stream, vocabulary, temperature
        self._held: dict[int, Logits | Future[Logits]] = {}

    def at(self, position: int) -> Logits:
        """[vocab], times the temperature."""
        held = self._held.get(position)
        if isinstance(held, Future) and not held.cancel():
            with suppress(TimeoutError):
                held = held.result(_PATIENCE_SECONDS)
        if not isinstance(held, np.ndarray):
            held = self._compute(position)
        self._held[position] = held
        return held

    def prefetch(self, positions: range) -> None:
        if self._vocabulary < _LEAST_PREFETCHED:
            return
        with suppress(RuntimeError):  # No thread can start, or Python is exiting.
            for position in positions:
                if position not in self._held:
                    self._held[position] = _thread(os.getpid()).submit(self._beside_pass, position)

    def drop_before(self, position: int) -> None:
        for passed in [at for at in list(self._held) if at < position]:
            self._held.pop(passed, None)

    def _beside_pass(self, position: int) -> Logits:
        _native.lend_core(True)
        try:
            return self._compute(position)
        finally:
            _native.lend_core(False)

    def _compute(self, position: int) -> Logits:
        noise = self._stream(position).standard_exponential(self._vocabulary).astype(np.float32)
        np.log(np.maximum(noise, np.float32(1e-30), out=noise), out=noise)
        noise *= -np.float32(self._temperature)
        return noise


@cache
def _thread(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork copies no threads."""
    return ThreadPoolExecutor(1, "foredraft-noise")
