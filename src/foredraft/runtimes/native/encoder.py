"""Runs an encoder over its whole input, in time slices."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from foredraft import _native
from foredraft.core.contracts import EncoderInput
from foredraft.core.pausing import SLICE_SECONDS, Sliced
from foredraft.hub.checkpoint import Checkpoint
from foredraft.runtimes.native.graph import Unfold

Features = NDArray[np.float32]  # [tokens or frames, width]
StageInput = Sequence[int] | Features

# Where the result need not be exact, a short clip keeps only this many of the frames of silence
# that pad it to a window.
_TRIMMED_PADDING = 200


class NativeEncoder:
    """Models that hold the same one share its output for an input."""

    def __init__(self, checkpoint: Checkpoint, draft: bool) -> None:
        self._checkpoint, self._draft = checkpoint, draft
        self._stages: list[tuple[_native.Program, Unfold]] = []

    def add(self, program: _native.Program, unfold: Unfold) -> None:
        self._stages.append((program, unfold))

    def encode(self, source: EncoderInput) -> Sliced[Features]:
        if self not in source.memo:
            source.memo[self] = yield from self.run(source, trim_padding=self._draft)
        return np.asarray(source.memo[self])

    def run(self, source: EncoderInput, trim_padding: bool) -> Sliced[StageInput]:
        """Through the stages that it has so far."""
        x: StageInput = source.tokens
        if source.samples is not None:
            frames = len(source.samples) // self._checkpoint.extractor.hop_length + _TRIMMED_PADDING
            x = self._checkpoint.features(source).T[: frames if trim_padding else None]
        for program, unfold in self._stages:
            cache = program.new_cache(_native.Format.f32)
            done = yield from run_in_slices(program, cache, *tokens_and_features(x, unfold))
            x = done.result()
        return x


def tokens_and_features(x: StageInput, unfold: Unfold) -> tuple[Sequence[int], Features | None]:
    """A stage that reads features gets a placeholder token for each."""
    if not isinstance(x, np.ndarray):
        return x, None
    margin = unfold.window // 2
    padded = np.pad(x, [(margin, margin), (0, 0)]) if margin else x
    windows = sliding_window_view(padded, unfold.window, axis=0)[:: unfold.stride]
    return [0] * len(windows), np.ascontiguousarray(windows.reshape(len(windows), -1))


def run_in_slices(
    program: _native.Program, cache: _native.Cache, tokens: Sequence[int], features: Features | None
) -> Sliced[_native.EncoderPass]:
    running = _native.EncoderPass(program, cache, tokens, features)
    while not running.advance(SLICE_SECONDS):
        yield
    return running
