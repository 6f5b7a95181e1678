"""Bayesian optimisation of the sublayers that `self:skip` skips (Zhang et al. 2023)."""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import optuna

from foredraft.api.llm import LLM, runner_of
from foredraft.core.errors import InputError
from foredraft.engine.stats import Totals
from foredraft.loading.skip_sets import usual_set
from foredraft.options.method import SKIP
from foredraft.workbench.prompt_files import Case

_NEIGHBOURS = 7  # Of the usual set, tried before the optimiser's own. Random sets are all poor.


@dataclass(frozen=True)
class SkipSetTiming:
    skipped: list[int]
    tokens_per_second: float
    tokens_per_step: float


class SkipSearch:
    def __init__(
        self,
        llm: LLM,
        cases: Sequence[Case],
        raw: bool,
        options: Mapping[str, Any],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._llm, self._cases, self._clock = llm, cases, clock
        self._options = {**options, "raw": raw, "beams": 1}
        self._target = runner_of(llm).models.skippable()
        self.sublayers = self._target.sublayers

    def warm_up(self, deadline: float) -> float:
        """Prefills the prompts. It returns an estimate of the seconds that `speedup` will take."""
        started = self._clock()
        self._measure("none", deadline)
        return 2 * (self._clock() - started)

    def speedup(self, skipped: list[int]) -> float:
        """Timed afresh, since the best of many noisy timings is too optimistic."""
        runner_of(self._llm).models.drafts[SKIP] = self._target.without(skipped)
        plain, skipping = (self._measure(draft, math.inf) for draft in ("none", SKIP))
        assert plain
        assert skipping
        return skipping[0] / plain[0]

    def timings(self, deadline: float) -> Iterator[SkipSetTiming]:
        """One for each set that is measured in time, the usual set first."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=_NEIGHBOURS)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        indices, usual, rng = (
            range(len(self.sublayers)),
            usual_set(self.sublayers),
            random.Random(0),
        )
        for number in range(1 + _NEIGHBOURS):
            flips = rng.sample(indices, math.ceil(len(indices) / 8) if number else 0)
            study.enqueue_trial({str(at): (at in usual) != (at in flips) for at in indices})
        while True:
            trial = study.ask()
            skipped = [at for at in indices if trial.suggest_categorical(str(at), [False, True])]
            runner_of(self._llm).models.drafts[SKIP] = self._target.without(skipped)
            if (measured := self._measure(SKIP, deadline)) is None:
                return
            study.tell(trial, measured[0])
            yield SkipSetTiming(skipped, *measured)

    def _measure(self, draft: str, deadline: float) -> tuple[float, float] | None:
        """Tokens a second and a step, after each first token. None once the time is up."""
        totals = Totals()
        for case in self._cases:
            pieces = []
            for piece in self._llm.stream(case.prompt, draft=draft, **self._options):
                if self._clock() > deadline:
                    return None
                pieces.append(piece)
                if piece.result:
                    totals += Totals.of(piece.result.stats, pieces)
        if not (steps := totals.steps - totals.requests):
            raise InputError(
                "Every answer is one token long, so nothing is drafted. Use other prompts."
            )
        return totals.tokens_per_second, (totals.new_tokens - totals.requests) / steps
