"""Times target and draft passes, in the order in which speculative decoding runs them."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from foredraft.core.contracts import Cache, Model, Segment, chain
from foredraft.core.scores import top_k
from foredraft.workbench.advice.traces import MAX_GAMMA

# The tokens in each pass of a round. Every ratio is over the one-token pass, so that comes often.
_ROUND = [size for more in range(2, MAX_GAMMA + 2) for size in [1] * (more % 3 == 2) + [more]]
_DRAFT_TOKENS = 2


@dataclass(frozen=True)
class TimedModel:
    model: Model
    cache: Cache
    groups: Sequence[int] = ()


class PassTimer:
    """Seconds for a target pass by its size, and for a draft token by its drafter's name."""

    def __init__(self) -> None:
        self.spent = 0.0
        self.rounds: list[dict[int | str, float]] = []

    def time_round(self, target: TimedModel, drafts: Mapping[str, TimedModel]) -> None:
        started = time.perf_counter()
        times: dict[int | str, list[float]] = defaultdict(list)
        for size in _ROUND:
            for name, draft in drafts.items():
                times[name].append(_draft_token_seconds(draft))
            times[size].append(_pass_seconds(target, size))
        self.rounds.append({key: median(each) for key, each in times.items()})
        self.spent += time.perf_counter() - started

    def seconds(self) -> dict[int | str, float]:
        """A machine's speed drifts, so each round is first scaled to the usual speed."""
        paces = [geometric_mean(each[size] for size in _ROUND) for each in self.rounds]
        scaled: dict[int | str, list[float]] = defaultdict(list)
        for pace, times in zip(paces, self.rounds, strict=True):
            for key, seconds in times.items():
                scaled[key].append(seconds / pace)
        return {key: median(each) * median(paces) for key, each in scaled.items()}


def _pass_seconds(target: TimedModel, size: int) -> float:
    cache = target.cache
    started = time.perf_counter()
    logits = target.model.forward([chain(cache, _tokens(cache, size), size)])
    float(logits[-1, 0])  # Waits for a device.
    cache.commit([])
    return time.perf_counter() - started


def _draft_token_seconds(draft: TimedModel) -> float:
    started = time.perf_counter()
    for node, token in enumerate(_tokens(draft.cache, _DRAFT_TOKENS)):
        top_k(draft.model.forward([Segment(draft.cache, [token], [node - 1], 1)], draft.groups), 1)
    draft.cache.commit([])
    return (time.perf_counter() - started) / _DRAFT_TOKENS


def _tokens(cache: Cache, count: int) -> list[int]:
    """Real ones, since a mixture of experts costs more for tokens that differ."""
    return ((cache.tokens[-count:] or [0]) * count)[:count]
