"""What passes cost here, timed in the order in which speculation makes them."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from foredraft.core.contracts import Cache, Model, Segment, chain
from foredraft.core.scores import top_k
from foredraft.workbench.advice.tracks import MAX_GAMMA

# The rows of a round's passes. Every ratio is over the pass of one row, so that comes often.
_ROUND = [rows for more in range(2, MAX_GAMMA + 2) for rows in [1] * (more % 3 == 2) + [more]]
_GUESSES = 2


@dataclass(frozen=True)
class Timed:
    model: Model
    cache: Cache
    groups: Sequence[int] = ()


class Costs:
    """Seconds for a pass of the target by its rows, and for a guess by its drafter's name."""

    def __init__(self) -> None:
        self.spent = 0.0
        self.rounds: list[dict[int | str, float]] = []

    def time_round(self, target: Timed, drafts: Mapping[str, Timed]) -> None:
        started = time.perf_counter()
        times: dict[int | str, list[float]] = defaultdict(list)
        for rows in _ROUND:
            for name, draft in drafts.items():
                times[name].append(_guess_seconds(draft))
            times[rows].append(_pass_seconds(target, rows))
        self.rounds.append({key: median(each) for key, each in times.items()})
        self.spent += time.perf_counter() - started

    def seconds(self) -> dict[int | str, float]:
        """A machine's speed drifts, so each round is first scaled to the usual speed."""
        paces = [geometric_mean(each[rows] for rows in _ROUND) for each in self.rounds]
        scaled: dict[int | str, list[float]] = defaultdict(list)
        for pace, times in zip(paces, self.rounds, strict=True):
            for key, seconds in times.items():
                scaled[key].append(seconds / pace)
        return {key: median(each) * median(paces) for key, each in scaled.items()}


def _pass_seconds(target: Timed, rows: int) -> float:
    cache = target.cache
    started = time.perf_counter()
    logits = target.model.forward([chain(cache, _tokens(cache, rows), rows)])
    float(logits[-1, 0])  # Waits for a device.
    cache.commit([])
    return time.perf_counter() - started


def _guess_seconds(draft: Timed) -> float:
    started = time.perf_counter()
    for node, token in enumerate(_tokens(draft.cache, _GUESSES)):
        top_k(draft.model.forward([Segment(draft.cache, [token], [node - 1], 1)], draft.groups), 1)
    draft.cache.commit([])
    return (time.perf_counter() - started) / _GUESSES


def _tokens(cache: Cache, count: int) -> list[int]:
    """Real ones, since a mixture of experts costs more for tokens that differ."""
    return ((cache.tokens[-count:] or [0]) * count)[:count]
