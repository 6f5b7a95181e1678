"""Turns the drafters' opinions on one next token into calibrated chances.

The drafters are a product of experts. A token's score adds up, over the drafters that offer it, a
line in the log-odds of that drafter's confidence; a softmax against "none of these" gives the
chances. The lines are fitted by gradient descent on the tokens that really came.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_STRANGER = -3.0  # The score of an offered token before any drafter's support.
_OFFSET_RATE, _SLOPE_RATE = 0.08, 0.015
_SUPPORT = 0.4  # What a second opinion counts for at first: drafters know much the same.


@dataclass(frozen=True, slots=True)
class Candidates:
    """One drafter's guesses at one next token."""

    drafter: str
    trust: float  # The slope to start from. The most trusted offer leads; the others support it.
    log_odds: Mapping[int, float]  # Of each token, against all that are not offered.

    @classmethod
    def of(cls, drafter: str, trust: float, confidences: Mapping[int, float]) -> "Candidates":
        rest = max(1 - sum(confidences.values()), 1e-3)
        least = max(confidences.values(), default=0) / 300
        odds = {token: math.log(c / rest) for token, c in confidences.items() if c > least}
        return cls(drafter, trust, odds)

    @property
    def best(self) -> int | None:
        return max(self.log_odds, key=self.log_odds.__getitem__, default=None)


@dataclass(slots=True)
class _Line:
    offset: float
    slope: float


class Calibrator:
    def __init__(self) -> None:
        self._lines: dict[tuple[str, str], _Line] = {}

    def chances(self, offers: Sequence[Candidates]) -> dict[int, float]:
        scores: dict[int, float] = {}
        for offer, line in self._with_lines(offers):
            offset, slope = line.offset, line.slope
            for token, log_odds in offer.log_odds.items():
                scores[token] = scores.get(token, _STRANGER) + offset + slope * log_odds
        weights = {token: math.exp(min(score, 50)) for token, score in scores.items()}
        total = 1 + sum(weights.values())
        return {token: weight / total for token, weight in weights.items()}

    def learn(self, offers: Sequence[Candidates], actual: int) -> None:
        chances = self.chances(offers)
        for offer, line in self._with_lines(offers):
            for token, log_odds in offer.log_odds.items():
                error = (token == actual) - chances[token]
                line.offset += _OFFSET_RATE * error
                line.slope += _SLOPE_RATE * error * log_odds

    def _with_lines(self, offers: Sequence[Candidates]) -> list[tuple[Candidates, _Line]]:
        lead = max(offers, key=lambda offer: offer.trust, default=None)
        pairs = []
        for offer in offers:
            assert lead is not None
            if (line := self._lines.get(key := (offer.drafter, lead.drafter))) is None:
                share = 1 if offer is lead else _SUPPORT
                line = self._lines[key] = _Line(-_STRANGER * share, offer.trust * share)
            pairs.append((offer, line))
        return pairs
