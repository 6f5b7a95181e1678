"""Which of a window's phrases to keep, and where the next window starts.

Timestamps can be off by half a second, so starting at one would lose or double a word. A window
therefore ends in a pause. If the model stops short of that, the next window starts a phrase early,
with that phrase's words forced as a prefix, and the model finds the word that follows them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foredraft.speech.loudness import Loudness
from foredraft.speech.timestamps import Phrase

_MIN_ADVANCE = 1.0  # Seconds.
_TIMESTAMP_ERROR = 0.4  # How far from a timestamp to look for the pause that it means.
# The context and the window need room for what follows the overlap.
_MAX_OVERLAP_TOKENS, _MAX_OVERLAP_SECONDS = 100, 20
_LOOP_REPEATS, _LOOP_TOKENS = 4, 32  # People repeat themselves too, but seldom more than this.


@dataclass(frozen=True)
class WindowSplit:
    kept: list[Phrase]
    advance: float  # Seconds to the next window.
    overlap: Sequence[int] = ()  # Words that are kept, but lie in the next window too.


def split_window(
    phrases: list[Phrase], ended: bool, loudness: Loudness, seconds: float
) -> WindowSplit | None:
    """`ended` is whether the model wrote its end token. None if nothing can be trusted."""
    valid, trusted = [], before_loop([word for phrase in phrases for word in phrase.words])
    for phrase in phrases:
        if (trusted := trusted - len(phrase.words)) < 0:
            ended = False
            break
        valid.append(phrase)
    closed = [phrase for phrase in valid if phrase.end is not None]
    if not closed:
        return WindowSplit(valid, seconds) if ended else None
    last = closed[-1]
    assert last.end is not None
    if (
        ended
        and len(closed) == len(phrases)
        and not loudness.has_speech_after(last.end + _TIMESTAMP_ERROR)
    ):
        return WindowSplit(closed, seconds)
    if last.end >= seconds - _TIMESTAMP_ERROR and ended and not valid[-1].words:
        return WindowSplit(closed, seconds)
    fits = (
        0 < len(last.words) <= _MAX_OVERLAP_TOKENS and last.end - last.start <= _MAX_OVERLAP_SECONDS
    )
    if fits and _MIN_ADVANCE + _TIMESTAMP_ERROR <= last.start < seconds - _MIN_ADVANCE:
        return WindowSplit(
            closed,
            loudness.pause(last.start - _TIMESTAMP_ERROR, last.start + _TIMESTAMP_ERROR),
            last.words,
        )
    pause = loudness.pause(last.end - _TIMESTAMP_ERROR, last.end + _TIMESTAMP_ERROR)
    return WindowSplit(closed, min(max(pause, _MIN_ADVANCE), seconds))


def before_loop(words: Sequence[int]) -> int:
    """How many tokens come before a repetition loop."""
    tokens, count = np.asarray(words), len(words)
    for period in range(1, len(words) // _LOOP_REPEATS + 1):
        repeats = (tokens[period:] == tokens[:-period]).tobytes()
        run = max(period * _LOOP_REPEATS, _LOOP_TOKENS) - period
        if (at := repeats.find(b"\1" * run)) >= 0:
            count = min(count, at + period)
    return count
