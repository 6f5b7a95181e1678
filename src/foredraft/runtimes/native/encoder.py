"""Runs an encoder over a whole source, in slices."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from foredraft import _native
from foredraft.core.contracts import EncoderInput
from foredraft.core.pausing import SLICE_SECONDS, Sliced
from foredraft.hub.checkpoint import Checkpoint
from foredraft.runtimes.native.graph import Unfolding

Rows = NDArray[np.float32]  # [rows, width]
Reading = Sequence[int] | Rows  # What a stage starts from.

# Where nothing has to be exact, a short clip is heard with only this many frames of the silence
# that pads it to a window.
_BRIEF_PADDING = 200


class NativeEncoder:
    """Models that hold the same one share its work on a source."""

    def __init__(self, checkpoint: Checkpoint, draft: bool) -> None:
        self._checkpoint, self._draft = checkpoint, draft
        self._stages: list[tuple[_native.Program, Unfolding | None]] = []

    def add(self, program: _native.Program, unfolding: Unfolding | None) -> None:
        self._stages.append((program, unfolding))

    def encode(self, source: EncoderInput) -> Sliced[Rows]:
        if self not in source.memo:
            source.memo[self] = yield from self.run(source, brief=self._draft)
        return np.asarray(source.memo[self])

    def run(self, source: EncoderInput, brief: bool) -> Sliced[Reading]:
        """Through the stages that it has so far."""
        reading: Reading = source.tokens
        if source.samples is not None:
            heard = len(source.samples) // self._checkpoint.extractor.hop_length + _BRIEF_PADDING
            reading = self._checkpoint.features(source).T[: heard if brief else None]
        for program, unfolding in self._stages:
            tokens, rows = unfolded(reading, unfolding)
            done = yield from whole(program, program.new_cache(_native.Format.f32), tokens, rows)
            reading = done.result()
        return reading


def unfolded(reading: Reading, unfolding: Unfolding | None) -> tuple[Sequence[int], Rows | None]:
    """A stage's tokens and rows. One that reads rows gets tokens that only count them."""
    if not isinstance(reading, np.ndarray):
        return reading, None
    assert unfolding is not None
    margin = unfolding.window // 2
    padded = np.pad(reading, [(margin, margin), (0, 0)]) if margin else reading
    windows = sliding_window_view(padded, unfolding.window, axis=0)[:: unfolding.stride]
    return [0] * len(windows), np.ascontiguousarray(windows.reshape(len(windows), -1))


def whole(
    program: _native.Program, cache: _native.Cache, tokens: Sequence[int], rows: Rows | None
) -> Sliced[_native.EncoderPass]:
    running = _native.EncoderPass(program, cache, tokens, rows)
    while not running.advance(SLICE_SECONDS):
        yield
    return running
