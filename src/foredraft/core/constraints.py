"""Logits processors, such as a generation config asks for."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from foredraft.core.draft import Logits
from foredraft.core.scores import beside

# Changes, in place, the scores of the token after a text. It keeps no state, since it is called for
# draft tokens too. A draft model's scores may cover fewer tokens than the target's.
Constraint = Callable[[Logits, list[int]], None]


def suppress(tokens: Collection[int], positions: range | None = None) -> Constraint:
    """Bans these tokens, everywhere or at these positions of the text."""

    def apply(scores: Logits, text: list[int]) -> None:
        if positions is None or len(text) in positions:
            ban(scores, tokens)

    return apply


def force(tokens: Collection[int], position: int) -> Constraint:
    def apply(scores: Logits, text: list[int]) -> None:
        if len(text) == position:
            scores[:] = -math.inf
            scores[[token for token in tokens if token < len(scores)]] = 0

    return apply


def no_repeat(size: int, source: Sequence[int] | None = None) -> Constraint:
    """Bans any n-gram of this size that the source, or else the text itself, already holds."""

    def apply(scores: Logits, text: list[int]) -> None:
        searched = text if source is None else source
        if len(searched) >= size and len(text) >= size - 1:
            runs = sliding_window_view(np.asarray(searched), size)
            begun = (runs[:, :-1] == text[len(text) - size + 1 :]).all(axis=1)
            ban(scores, runs[begun, -1].tolist())

    return apply


def bias(sequences: Sequence[tuple[Sequence[int], float]]) -> Constraint:
    """Adds to the score of a sequence's last token, after its others."""

    def apply(scores: Logits, text: list[int]) -> None:
        for (*start, last), amount in sequences:
            fits = len(start) < len(text) and last < len(scores)
            if fits and text[len(text) - len(start) :] == start:
                scores[last] += amount

    return apply


def logit_bias(amounts: Mapping[int, float]) -> Constraint:
    tokens = np.array(sorted(amounts), np.int64)
    values = np.array([amounts[token] for token in tokens.tolist()], np.float32)

    def apply(scores: Logits, text: list[int]) -> None:
        known = np.searchsorted(tokens, len(scores))
        scores[beside(scores, tokens[:known])] += beside(scores, values[:known])

    return apply


def occurrence_penalties(start: int, presence: float, frequency: float) -> Constraint:
    """The presence and frequency penalties, over the text from `start` on."""

    def apply(scores: Logits, text: list[int]) -> None:
        counts = Counter(text[start:])
        amounts = {token: -presence - frequency * count for token, count in counts.items()}
        logit_bias(amounts)(scores, text)

    return apply


def ban(scores: Logits, tokens: Collection[int]) -> None:
    if known := [token for token in tokens if token < len(scores)]:
        scores[known] = -math.inf
