"""Bayesian optimisation of the sublayers that `self:skip` passes over (Zhang et al. 2023)."""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import optuna

from foredraft.api.llm import LLM, runner_of
from foredraft.core.errors import InputError
from foredraft.loading.skip_sets import usual_set
from foredraft.options.method import SKIP
from foredraft.workbench.prompt_files import Case

_NEIGHBOURS = 7  # Of the usual set, tried before the model leads. A random set is never any good.


@dataclass(frozen=True)
class Finding:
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
        """Reads the prompts. It gives the seconds that `speedup` will take, at a guess."""
        started = self._clock()
        self._measure("none", deadline)
        return 2 * (self._clock() - started)

    def speedup(self, skipped: list[int]) -> float:
        """Timed afresh, since the best of many noisy timings flatters its set."""
        runner_of(self._llm).models.drafts[SKIP] = self._target.without(skipped)
        plain, skipping = (self._measure(draft, math.inf) for draft in ("none", SKIP))
        assert plain
        assert skipping
        return skipping[0] / plain[0]

    def findings(self, deadline: float) -> Iterator[Finding]:
        """One for each set that is measured in time, the usual set first."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=_NEIGHBOURS)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        everyone, usual, dice = (
            range(len(self.sublayers)),
            usual_set(self.sublayers),
            random.Random(0),
        )
        for number in range(1 + _NEIGHBOURS):
            flips = dice.sample(everyone, math.ceil(len(everyone) / 8) if number else 0)
            study.enqueue_trial({str(at): (at in usual) != (at in flips) for at in everyone})
        while True:
            trial = study.ask()
            skipped = [at for at in everyone if trial.suggest_categorical(str(at), [False, True])]
            runner_of(self._llm).models.drafts[SKIP] = self._target.without(skipped)
            if (measured := self._measure(SKIP, deadline)) is None:
                return
            study.tell(trial, measured[0])
            yield Finding(skipped, *measured)

    def _measure(self, draft: str, deadline: float) -> tuple[float, float] | None:
        """Tokens a second and a step, after each first token. None once the time is up."""
        tokens, steps, seconds = 0, 0, 0.0
        for case in self._cases:
            for piece in self._llm.stream(case.prompt, draft=draft, **self._options):
                if self._clock() > deadline:
                    return None
                if piece.result:
                    stats = piece.result.stats
                    tokens, steps = tokens + stats.new_tokens - 1, steps + stats.steps - 1
                    seconds += stats.decode_seconds
        if not steps:
            raise InputError(
                "Every answer is one token long, so nothing is guessed. Use other prompts."
            )
        return tokens / seconds, tokens / steps
