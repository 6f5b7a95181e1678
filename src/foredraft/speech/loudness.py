"""Where a window is silent, and where it can be cut without cutting a word."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from foredraft.speech.recording import Samples
from foredraft.speech.timestamps import TICK

_FLOOR = 4e-5  # Just over one step of 16-bit audio, and so above its dither.
_PAUSE_TICKS = 10  # Longer than the closure of a p, t or k.
_SPEECH_SHARE = 0.15  # Of the loudest syllable, which the soft ones still reach.
_SPEECH_SWING = 1.5  # Syllables swell by more than this factor, even over loud noise.


class Loudness:
    def __init__(self, samples: Samples, rate: int) -> None:
        size = round(rate * TICK)
        self._ticks = np.pad(samples, (0, -len(samples) % size), "edge").reshape(-1, size)
        self._levels = self._ticks.std(axis=1)  # Without any DC offset.
        around = np.pad(self._levels, _PAUSE_TICKS // 2, "reflect")
        self._smooth = sliding_window_view(around, _PAUSE_TICKS).mean(axis=1)  # [ticks + 1]

    @property
    def onset(self) -> float:
        """When the opening silence, or faint and steady hiss, ends."""
        smooth = self._smooth
        swung = np.maximum.accumulate(smooth) > _SPEECH_SWING * np.minimum.accumulate(smooth)
        first = int((swung & (smooth > _FLOOR)).argmax())
        faint = first and smooth[:first].max() < max(_SPEECH_SHARE * smooth.max(), _FLOOR)
        return first * TICK if faint else 0.0

    @property
    def steady(self) -> bool:
        """Whether it is only hiss, hum or a tone, apart from any silence."""
        # Differences weaken a low hum, under which speech may hide.
        treble = np.diff(self._ticks, axis=1).std(axis=1)
        return _steady(self._levels) and _steady(treble)

    def silent(self, start: float, end: float) -> bool:
        return not (self._levels[_tick(start) : _tick(end) + 1] > _FLOOR).any()

    def has_speech_after(self, time: float) -> bool:
        """Whether anything after this time is nearly as loud as what came before."""
        before, after = np.split(self._smooth, [max(_tick(time), 1)])
        return bool((after > before.max() * _SPEECH_SHARE).any())

    def pause(self, start: float, end: float) -> float:
        """The quietest moment between two times, and the latest of equals."""
        last = min(_tick(end), len(self._smooth) - 1)
        stretch = self._smooth[min(_tick(start), last) : last + 1]
        return (last - int(stretch[::-1].argmin())) * TICK


def _steady(levels: Samples) -> bool:
    stretches = sliding_window_view(np.pad(levels, _PAUSE_TICKS), _PAUSE_TICKS)
    means = stretches[stretches.min(axis=1) > _FLOOR].mean(axis=1)
    return not len(means) or bool(means.max() < _SPEECH_SWING * means.min())


def _tick(seconds: float) -> int:
    return max(round(seconds / TICK), 0)
