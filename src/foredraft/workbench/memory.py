"""The most memory that the process holds during a run."""

import threading
from typing import Self

import psutil

_EVERY = 0.05  # Seconds.


class PeakMemory:
    """Sampled, since the system's own peak cannot be reset everywhere."""

    def __init__(self) -> None:
        self.bytes = 0
        self._process, self._done = psutil.Process(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._watcher.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._watcher.join()
        self._sample()

    def _watch(self) -> None:
        while not self._done.wait(_EVERY):
            self._sample()

    def _sample(self) -> None:
        self.bytes = max(self.bytes, self._process.memory_info().rss)
