"""Which of a window's phrases to keep, and where the next window starts.

Timestamps can be off by half a second, so starting at one would lose or double a word. A window
therefore ends in a pause. If the model stops short of that, the next window starts a phrase early,
with that phrase's words already written, and the model itself finds the word that follows them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foredraft.speech.loudness import Loudness
from foredraft.speech.timestamps import Phrase

_LEAST_ADVANCE = 1.0  # Seconds.
_DRIFT = 0.4  # How far from a timestamp to look for the pause that it means.
_LEAD_TOKENS, _LEAD_SECONDS = 100, 20  # The context and the window need room for what follows.
_LOOP_REPEATS, _LOOP_TOKENS = 4, 32  # People repeat themselves too, but seldom more than this.


@dataclass(frozen=True)
class Seam:
    kept: list[Phrase]
    advance: float  # Seconds to the next window.
    lead: Sequence[int] = ()  # Words that are kept, but lie in the next window too.


def seam(phrases: list[Phrase], ended: bool, loudness: Loudness, seconds: float) -> Seam | None:
    """`ended` is whether the model wrote its end token. None if nothing can be trusted."""
    sound, trusted = [], before_loop([word for phrase in phrases for word in phrase.words])
    for phrase in phrases:
        if (trusted := trusted - len(phrase.words)) < 0:
            ended = False
            break
        sound.append(phrase)
    closed = [phrase for phrase in sound if phrase.end is not None]
    if not closed:
        return Seam(sound, seconds) if ended else None
    last = closed[-1]
    assert last.end is not None
    if ended and len(closed) == len(phrases) and not loudness.goes_on(last.end + _DRIFT):
        return Seam(closed, seconds)
    if last.end >= seconds - _DRIFT and ended and not sound[-1].words:
        return Seam(closed, seconds)
    fits = 0 < len(last.words) <= _LEAD_TOKENS and last.end - last.start <= _LEAD_SECONDS
    if fits and _LEAST_ADVANCE + _DRIFT <= last.start < seconds - _LEAST_ADVANCE:
        return Seam(closed, loudness.pause(last.start - _DRIFT, last.start + _DRIFT), last.words)
    pause = loudness.pause(last.end - _DRIFT, last.end + _DRIFT)
    return Seam(closed, min(max(pause, _LEAST_ADVANCE), seconds))


def before_loop(words: Sequence[int]) -> int:
    """How many words come before the model starts to go round in circles."""
    tokens, count = np.asarray(words), len(words)
    for period in range(1, len(words) // _LOOP_REPEATS + 1):
        echoes = (tokens[period:] == tokens[:-period]).tobytes()
        run = max(period * _LOOP_REPEATS, _LOOP_TOKENS) - period
        if (at := echoes.find(b"\1" * run)) >= 0:
            count = min(count, at + period)
    return count
