"""One run of `advise`: measures the candidates that passed the screening."""

import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain, zip_longest
from typing import Any

from foredraft.core.errors import ForedraftError, TorchMissingError
from foredraft.drafters import MODEL_FREE_DRAFTERS
from foredraft.workbench.advice.costs import Costs, Timed
from foredraft.workbench.advice.forecast import WORTHWHILE, Forecast, Prices, forecast
from foredraft.workbench.advice.screening import Candidate
from foredraft.workbench.advice.tracks import MAX_GAMMA, Answer, Track, write
from foredraft.workbench.prompt_files import Case
from foredraft.workbench.subject import Subject

_BATCH = 8
# Passes are timed at each prompt's length, until they have had their time.
_ROUNDS_A_PROMPT, _LEAST_ROUNDS, _TIMING_SECONDS = 3, 3, 20.0
_SECONDS_A_PROMPT = 1.0

log = logging.getLogger("foredraft")


@dataclass(frozen=True)
class Scored:
    case: Case
    texts: list[str]  # Of the answer's tokens.
    room: int
    tracks: dict[str, Track]


@dataclass(frozen=True)
class Rating:
    candidate: Candidate
    cost_ratio: float
    overall: Forecast
    tasks: dict[str, Forecast]

    @property
    def helps(self) -> bool:
        return self.overall.speedup >= WORTHWHILE and not self.overall.uncertain

    def as_json(self) -> dict[str, Any]:
        tasks = {task: each.as_json() for task, each in self.tasks.items()}
        figures = {"cost_ratio": self.cost_ratio, **self.overall.as_json(), "tasks": tasks}
        return {**asdict(self.candidate), **figures}


def spread(cases: Sequence[Case]) -> list[Case]:
    """One of each task in turn, so that the first few speak for all."""
    tasks: dict[str, list[Case]] = {}
    for case in cases:
        tasks.setdefault(case.category, []).append(case)
    return list(filter(None, chain.from_iterable(zip_longest(*tasks.values()))))


@dataclass
class Survey:
    subject: Subject
    candidates: Sequence[Candidate]
    scored: list[Scored] = field(default_factory=list)
    _costs: Costs = field(default_factory=Costs)
    _seconds: dict[str, float] = field(default_factory=dict)  # Of work too small to time alone,
    _counts: dict[str, int] = field(default_factory=dict)  # and how often it was done.

    @property
    def names(self) -> list[str]:
        return [each.draft for each in self.candidates if not each.refusal]

    def load(self) -> None:
        for candidate in self.candidates:
            try:
                if not candidate.refusal and not self.subject.load(candidate.draft):
                    candidate.refusal = "The target cannot undo a wrong guess, so it takes none."
            except TorchMissingError:
                raise
            except ForedraftError as error:
                candidate.refusal = str(error)

    def run(self, cases: Sequence[Case], seconds: float) -> None:
        """Starts no prompt after `seconds`. Those that are done stay, whatever ends it."""
        deadline, batch = time.monotonic() + seconds, []
        for number, case in enumerate(cases, 1):
            log.info("%d of %d: %s", number, len(cases), case.category)
            batch.append(Answer(self.subject, case, self.names))
            if len(batch) == _BATCH or number == len(cases) or time.monotonic() > deadline:
                log.info("Writing the answers, and scoring the drafts against them.")
                write(self.subject.model, batch)
                while batch:
                    self._score(batch.pop(0))
                if time.monotonic() > deadline and number < len(cases):
                    log.info("Time is up after %d prompts. Raise --minutes for more.", number)
                    return

    def prices(self, name: str = "") -> Prices:
        seconds = self._costs.seconds()
        seconds |= {key: spent / self._counts[key] for key, spent in self._seconds.items()}
        passes = [seconds[guesses + 1] for guesses in range(MAX_GAMMA + 1)]
        return Prices(passes, seconds.get(name, 0.0), seconds[""])

    def ratings(self) -> list[Rating]:
        """Best first."""
        ratings = [self._rate(each) for each in self.candidates if self.scored and not each.refusal]
        return sorted(ratings, key=lambda rating: -rating.overall.speedup)

    def _rate(self, candidate: Candidate) -> Rating:
        prices = self.prices(candidate.draft)

        def over(answers: Sequence[Scored]) -> Forecast:
            return forecast([(each.tracks[candidate.draft], each.room) for each in answers], prices)

        tasks = {
            task: over([each for each in self.scored if each.case.category == task])
            for task in dict.fromkeys(each.case.category for each in self.scored)
        }
        return Rating(candidate, prices.guess / prices.plain, over(self.scored), tasks)

    def _score(self, answer: Answer) -> None:
        subject, tracks, timed = self.subject, {}, {}
        self._count("", answer.drawing_seconds, len(answer.tokens))
        for name, drafter in answer.free.items():
            tracks[name] = drafter.track(answer.tokens)
            self._count(name, drafter.seconds, sum(tracks[name].offered) + len(answer.tokens))
        models = {
            name: subject.draft(name) for name in self.names if name not in MODEL_FREE_DRAFTERS
        }
        for name, model in models.items():
            if subject.borrows(name):
                cache = answer.cache
            elif subject.can_read(name, answer.prompt):
                tracks[name], cache = answer.model_track(name)
            else:
                tracks[name] = Track([0] * len(answer.tokens), [0] * len(answer.tokens))
                continue
            timed[name] = Timed(model, cache, answer.groups(model, len(answer.text)))
        # Only now, since it cuts the target's cache shorter.
        for name, model in models.items():
            if subject.borrows(name):
                tracks[name] = answer.borrowed_track(model)
        self._time(Timed(subject.model, answer.cache), timed, answer)
        self.scored.append(Scored(answer.case, answer.texts, answer.room, tracks))

    def _time(self, target: Timed, drafts: dict[str, Timed], answer: Answer) -> None:
        middle, costs = len(answer.text) - len(answer.tokens) // 2, self._costs
        for each in (target, *drafts.values()):
            each.cache.truncate(min(middle, each.model.context - MAX_GAMMA - 1))
        before = costs.spent
        for _ in range(_ROUNDS_A_PROMPT):
            brief = costs.spent < min(before + _SECONDS_A_PROMPT, _TIMING_SECONDS)
            if brief or len(costs.rounds) < _LEAST_ROUNDS:
                costs.time_round(target, drafts)

    def _count(self, key: str, seconds: float, count: int) -> None:
        self._seconds[key] = self._seconds.get(key, 0.0) + seconds
        self._counts[key] = self._counts.get(key, 0) + count
