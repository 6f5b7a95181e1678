"""Whisper's timestamp tokens. Timed text is a list of phrases, each `<|start|> words <|end|>`."""

import math
from dataclasses import dataclass

import numpy as np

from foredraft.core.constraints import Constraint
from foredraft.core.draft import Logits
from foredraft.core.scores import on_host

TICK = 0.02  # Seconds from one timestamp token to the next.
_TIMES = 1501  # From 0 to 30 seconds.


@dataclass(frozen=True)
class Phrase:
    start: float  # Seconds into the window.
    end: float | None  # None if the model did not close it.
    tokens: list[int]
    words: list[int]  # The tokens, without timestamps and control tokens.


@dataclass(frozen=True)
class Timestamps:
    """The vocabulary's order: words, the end token, control tokens, `no_timestamps`, the times."""

    end_token: int
    no_timestamps: int
    max_initial_index: int | None  # In ticks: the latest value of a window's first timestamp.

    @property
    def zero(self) -> int:
        return self.no_timestamps + 1

    @property
    def tokens(self) -> range:
        """All but the words."""
        return range(self.end_token, self.zero + _TIMES)

    def constraint(self, prompt_length: int) -> Constraint:
        zero = self.zero

        def apply(scores: Logits, text: list[int]) -> None:
            written = text[prompt_length:]
            if not written:
                scores[:zero] = -math.inf
                if self.max_initial_index is not None:
                    scores[zero + self.max_initial_index + 1 :] = -math.inf
                return
            scores[self.no_timestamps : zero] = -math.inf
            latest = next(
                (token for token in reversed(written) if token >= zero), self.no_timestamps
            )
            if written[-1] < zero:  # Inside a phrase, which must take some time.
                scores[zero : latest + 1] = -math.inf
            elif len(written) == 1 or written[-2] >= zero:  # Just opened.
                scores[zero:] = -math.inf
                return
            else:  # Just closed.
                scores[: self.end_token] = -math.inf
                scores[zero:latest] = -math.inf
            # The chance that a phrase ends here is spread over many neighbouring times.
            if _log_total(on_host(scores[zero:])) > float(scores[:zero].max()):
                scores[:zero] = -math.inf

        return apply

    def phrases(self, tokens: list[int]) -> list[Phrase]:
        """The last may be open, and then may have no words yet."""
        phrases: list[Phrase] = []
        start, held = 0.0, list[int]()
        for token in tokens:
            held.append(token)
            if token >= self.zero:
                time = (token - self.zero) * TICK
                if len(held) > 1:
                    phrases.append(self.phrase(start, time, held))
                    held = []
                start = time
        return [*phrases, self.phrase(start, None, held)] if held else phrases

    def phrase(self, start: float, end: float | None, tokens: list[int]) -> Phrase:
        return Phrase(start, end, tokens, [token for token in tokens if token < self.end_token])


def _log_total(scores: Logits) -> float:
    peak = float(scores.max(initial=-math.inf))
    return peak + math.log(np.exp(scores - peak).sum()) if math.isfinite(peak) else peak
