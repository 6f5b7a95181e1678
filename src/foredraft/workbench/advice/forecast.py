"""Plays a drafter's guesses through the steps of speculation, at the measured costs.

Right guesses come in runs, so the formula's one α for all of them misjudges long chains. Stepping
through the real hits and misses does not, and equals the formula when they are independent.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from foredraft.workbench.advice.tracks import MAX_GAMMA, Track
from foredraft.workbench.intervals import Interval, jackknife, share

WORTHWHILE = 1.05  # The least speed-up that is worth a draft.

_BANDS = {"excellent": 0.7, "good": 0.5, "poor": 0.0}
_AS_GOOD = 0.99  # Of the best speed-up. The shorter chain risks less.


@dataclass(frozen=True)
class Prices:
    """In seconds."""

    passes: Sequence[float]  # Of the target, by the number of guesses in it.
    guess: float
    token: float  # To draw and spell one.

    @property
    def plain(self) -> float:
        return self.passes[0] + self.token


@dataclass(frozen=True)
class Forecast:
    prompts: int
    alpha: float | None
    alpha_interval: Interval | None
    band: str
    coverage: float  # The share of the tokens for which it has a guess.
    gamma: int  # The best, of those above 0.
    tokens_per_step: float
    speedup: float
    speedup_interval: Interval | None
    speedup_by_gamma: list[float]  # From 0.

    @property
    def uncertain(self) -> bool:
        """Whether the prompts are too few to bear out a gain, or to rule one out."""
        if self.alpha is None or self.speedup_interval is None:
            return self.alpha is not None
        low, high = self.speedup_interval
        return low <= 1 if self.speedup >= WORTHWHILE else high >= WORTHWHILE

    @property
    def grade(self) -> str:
        """The band, if the evidence allows one."""
        return "uncertain" if self.uncertain else self.band

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"band": self.grade}


Text = tuple[Track, int]  # With the most tokens that its answer could have had.


def steps(track: Track, room: int, gamma: int) -> Iterator[tuple[int, int]]:
    """The guesses made and accepted in each step after the first token."""
    at = 1
    while at < len(track.offered):
        guesses = min(gamma, track.offered[at], room - at - 1)
        accepted = min(guesses, track.right[at])
        yield guesses, accepted
        at += accepted + 1


def forecast(texts: Sequence[Text], prices: Prices) -> Forecast:
    tokens = sum(len(track.offered) for track, _ in texts)
    counts = [
        (sum(map(bool, track.right[1:])), sum(map(bool, track.offered[1:]))) for track, _ in texts
    ]
    hits, tries = map(sum, zip(*counts, strict=True))
    alpha = hits / tries if tries else None
    times = [[_seconds(*text, g, prices) for text in texts] for g in range(MAX_GAMMA + 1)]
    speedups = [sum(times[0]) / sum(each) if sum(each) else 1.0 for each in times]
    gamma = next(g for g in range(1, len(times)) if speedups[g] >= _AS_GOOD * max(speedups[1:]))
    interval = jackknife(list(zip(times[0], times[gamma], strict=True)), lambda a, b: a / b)
    band = next(band for band, least in _BANDS.items() if (alpha or 0) >= least)
    return Forecast(
        len(texts),
        alpha,
        share(counts),
        band,
        tries / max(tokens - len(texts), 1),
        gamma,
        tokens / sum(1 + len(list(steps(*text, gamma))) for text in texts),
        speedups[gamma],
        interval,
        speedups,
    )


def _seconds(track: Track, room: int, gamma: int, prices: Prices) -> float:
    made = [guesses for guesses, _ in steps(track, room, gamma)]
    drafting = sum(made) * prices.guess + (track.reading_seconds if any(made) else 0)
    return drafting + sum(prices.passes[n] for n in made) + (len(track.offered) - 1) * prices.token
