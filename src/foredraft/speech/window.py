"""A window that moves along a recording. Only the samples under it are in memory."""

import numpy as np

from foredraft.speech.recording import Recording, Samples


class AudioWindow:
    def __init__(self, recording: Recording, rate: int, window: int) -> None:
        self.rate = rate
        self._blocks, self._window = recording.blocks(rate), window
        self._held: Samples = np.zeros(0, np.float32)
        self._passed = 0

    @property
    def position(self) -> float:
        return self._passed / self.rate

    def read(self) -> tuple[Samples, bool]:
        """The window from here on, and whether the recording ends in it."""
        blocks, count = [self._held], len(self._held)
        while count <= self._window and (block := next(self._blocks, None)) is not None:
            blocks.append(block)
            count += len(block)
        self._held = np.concatenate(blocks)
        return self._held[: self._window], count <= self._window

    def advance(self, seconds: float) -> None:
        """At most to the end of what was read."""
        count = min(round(seconds * self.rate), len(self._held))
        self._held, self._passed = self._held[count:], self._passed + count
