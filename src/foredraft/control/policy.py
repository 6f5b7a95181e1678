"""Prices rows and draft passes in tokens, so that each step can buy what pays."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from foredraft.control.calibration import Calibrator
from foredraft.control.cost import MAX_GUESSES, CostCurve
from foredraft.core.draft import Budget

_LEAST_CHANCE = 0.02  # Under this, a guess is not worth even the Python that handles it.
_CURIOSITY = 0.007  # The share of time spent on trying draft models that are out of use.
_WARM_UP = 3  # A model's first passes touch fresh memory, and must not condemn it.
# A batch is at capacity once another row costs this share of a token's time. What is left of the
# gain goes to the drafting.
_CAPACITY = 0.5
_FEW, _PAST_THE_KNEE = 4, 1.4
_PLAIN_EVERY = 150  # Passes. Without a plain one now and then, nobody would know what it costs.


@dataclass
class Ratio:
    """A ratio of two sums that forget their past."""

    above: float
    below: float
    memory: float

    def add(self, above: float, below: float) -> None:
        self.above = self.above * self.memory + above
        self.below = self.below * self.memory + below

    @property
    def value(self) -> float:
        return self.above / self.below if self.below > 0 else 0.0


class DraftModelStats:
    """What is known of one draft model."""

    def __init__(self, target: CostCurve, relative_cost: float) -> None:
        self.cost = CostCurve()
        self.opening = Ratio(0.0, 0.0, 0.7)  # Its encoder's seconds for a row of a source.
        self.credit = 0.0  # Seconds that it may spend without promising a gain.
        self._skills: dict[str, Ratio] = {}
        self._target, self._relative_cost = target, relative_cost

    def seconds(self, rows: int) -> float:
        if self.cost.passes >= _WARM_UP:
            return self.cost.seconds(rows)
        expected = self._target.seconds(rows) * self._relative_cost
        return min(expected, self.cost.seconds(rows)) if self.cost.passes else expected

    def opening_seconds(self, rows: int) -> float:
        return self.opening.value * rows if self.opening.below else self.seconds(rows)

    def chain_rate(self, alpha: float) -> float:
        """The tokens a second that a plain chain of its guesses would reach."""
        draft, tokens, best = self.seconds(1), 1.0, 0.0
        for gamma in range(1, 6):
            tokens += alpha**gamma
            best = max(best, tokens / (gamma * draft + self._target.seconds(gamma + 1)))
        return best

    def skill(self, regime: str, hope: float, certainty: float) -> Ratio:
        """How often its best guess is right where the free drafters' is wrong.

        It starts as `certainty` guesses at the `hope`d rate. Call it once for each new text, which
        renews a little of that: too little to make a useless model read every prompt.
        """
        weight = certainty / 8 if regime in self._skills else certainty
        skill = self._skills.setdefault(regime, Ratio(0.0, 0.0, 0.96))
        skill.add(weight * hope, weight)
        return skill


class DraftPolicy:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self.cost = CostCurve()
        self._speed = Ratio(0.0, 0.0, 0.9)
        self._crowd = 1  # The requests that the speed is of.
        self._records: dict[str, DraftModelStats] = {}
        self._standing: dict[Hashable, Ratio] = {}
        self._odds: dict[str, Calibrator] = defaultdict(Calibrator)

    def odds(self, regime: str) -> Calibrator:
        return self._odds[regime]

    def record_of(self, drafter: str, relative_cost: float) -> DraftModelStats:
        if drafter not in self._records:
            self._records[drafter] = DraftModelStats(self.cost, relative_cost)
        return self._records[drafter]

    def standing(self, kind: Hashable, hope: float) -> Ratio:
        """How often a kind of guess at a whole step of a beam search holds all the real beams."""
        return self._standing.setdefault(kind, Ratio(2 * hope, 2.0, 0.95))

    def plan(
        self, rows: int, requests: int, depth: int, rivals: int = 1, alone: bool = False
    ) -> Budget:
        """The budget for one of the requests in hand, in a pass that has `rows` already.

        `rivals` have yet to guess, this one included. Each row is priced as if the others took one
        too, so the cheap rows go to the likeliest guesses of all, and not to whoever asks first.
        """
        plain = self.cost.seconds(requests)
        if not self._speed.below or not 2 / 3 < requests / self._crowd < 3 / 2:
            # As if four steps had run faster than plain ones: twice as fast, for a lone request.
            self._speed = Ratio(4 * (requests + math.sqrt(requests)), 4 * plain, 0.9)
            self._crowd = requests
        rate = max(self._speed.value, requests / plain)
        crowded = requests > 1 and not alone  # One job's beams or rows are guessed together.
        full = crowded and self._at_capacity(requests)
        if full or (rows == 1 and self.cost.since_single >= _PLAIN_EVERY):
            return Budget(depth, [math.inf] * MAX_GUESSES, rate)
        return budget_for(self.cost, rows, rate, depth, rivals)

    def _at_capacity(self, requests: int) -> bool:
        plain = self.cost.seconds(requests)
        if requests > _FEW and plain >= _PAST_THE_KNEE * self.cost.seconds(1):
            return True  # Each request's draft reads and guesses alone, which eats a small gain.
        return requests * self.cost.margins(requests)[0] >= _CAPACITY * plain

    def expect_new_text(self) -> None:
        """How fast one text went says little about the next."""
        if self._crowd == 1:
            self._speed.above = self._speed.below = 0.0

    def record_step(self, tokens: int, seconds: float) -> None:
        self._speed.add(tokens, seconds)
        for record in self._records.values():
            record.credit += _CURIOSITY * seconds / len(self._records)


def budget_for(cost: CostCurve, rows: int, rate: float, depth: int, rivals: int = 1) -> Budget:
    margins = cost.margins(rows)
    if rivals > 1:
        margins = [
            margins[min(n * rivals + rivals // 2, len(margins) - 1)] for n in range(MAX_GUESSES)
        ]
    return Budget(depth, [max(rate * margin, _LEAST_CHANCE) for margin in margins], rate)
