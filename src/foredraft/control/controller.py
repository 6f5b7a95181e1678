"""Prices rows and draft passes in tokens, so that each step can buy what pays."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from foredraft.control.cost import CostCurve
from foredraft.control.odds import Odds
from foredraft.core.draft import Budget

_LEAST_CHANCE = 0.02  # Under this, a guess is not worth even the Python that handles it.
_CURIOSITY = 0.012  # The share of time spent on draft models that seem not to pay.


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


class Record:
    """What is known of one draft model."""

    def __init__(self, target: CostCurve, relative_cost: float) -> None:
        self.cost = CostCurve()
        # Tokens gained for a unit of doubt, by how many passes the step has had. Hopeful at first.
        self._yields = [Ratio(2.4, 2.0, 0.9) for _ in range(4)]
        self.acceptance = Ratio(2.8, 4.0, 0.97)  # Of the guesses that it sampled.
        self.credit = 0.0  # Seconds that it may spend without promising a gain.
        self._target, self._relative_cost = target, relative_cost

    def seconds(self, rows: int) -> float:
        if self.cost.measured:
            return self.cost.seconds(rows)
        return self._target.seconds(rows) * self._relative_cost

    def gain(self, turn: int) -> Ratio:
        return self._yields[min(turn, len(self._yields) - 1)]


class Controller:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self.cost = CostCurve()
        self._speed = Ratio(0.0, 0.0, 0.95)
        self._records: dict[str, Record] = {}
        self._odds: dict[str, Odds] = defaultdict(Odds)

    def odds(self, regime: str) -> Odds:
        """Guesses fare differently when the target is greedy, and under each way of sampling."""
        return self._odds[regime]

    def record_of(self, drafter: str, relative_cost: float) -> Record:
        if drafter not in self._records:
            self._records[drafter] = Record(self.cost, relative_cost)
        return self._records[drafter]

    def plan(self, rows: int, requests: int, depth: int) -> Budget:
        """The budget for one of the requests of a pass that has `rows` already."""
        rate = max(self._speed.value, requests / self.cost.seconds(requests))
        return budget_for(self.cost, rows, rate, depth)

    def record_step(self, tokens: int, seconds: float) -> None:
        self._speed.add(tokens, seconds)
        for record in self._records.values():
            record.credit += _CURIOSITY * seconds / len(self._records)


def budget_for(cost: CostCurve, rows: int, rate: float, depth: int) -> Budget:
    return Budget(depth, [max(rate * margin, _LEAST_CHANCE) for margin in cost.margins(rows)], rate)
