"""Counts a request's guesses."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from foredraft.core.draft import ROOT, Draft, Verdict
from foredraft.core.results import DrafterStats, Stats
from foredraft.drafters.lookup import foreseen


class StatsCounter:
    def __init__(
        self,
        prompt_tokens: int,
        cached_tokens: int,
        started: float,
        pass_clock: Callable[[], float] = float,
        prediction: Sequence[int] = (),
    ) -> None:
        """`pass_clock` runs only during the target's passes."""
        self._prompt_tokens, self._cached_tokens = prompt_tokens, cached_tokens
        self._started = self._first_token = self._last_token = started
        self._pass_clock, self._first_pass, self._prediction = pass_clock, 0.0, prediction
        self._steps = 0
        self._drafted: Counter[str] = Counter()
        self._accepted: Counter[str] = Counter()
        self._tried_at: Counter[int] = Counter()
        self._accepted_at: Counter[int] = Counter()

    def step(self, now: float) -> None:
        if not self._steps:
            self._first_token, self._first_pass = now, self._pass_clock()
        self._last_token = now
        self._steps += 1

    def count_drafted(self, drafter: str, drafted: int, accepted: int) -> None:
        self._drafted[drafter] += drafted
        self._accepted[drafter] += accepted

    def count_verified(self, depth: int, accepted: bool) -> None:
        self._tried_at[depth] += 1
        self._accepted_at[depth] += accepted

    def record(self, draft: Draft, verdict: Verdict, emitted: int, last: bool, now: float) -> None:
        """In the last step, guesses deeper than `emitted` lie past the stop, and do not count."""
        self.step(now)
        path = verdict.path[:emitted]
        for node, (guess, depth) in enumerate(zip(draft.guesses, draft.depths(), strict=True)):
            self.count_drafted(guess.drafter, depth <= emitted or not last, node in path)
        parents = {guess.parent for guess in draft.guesses}
        for depth, node in enumerate([ROOT, *path][:emitted]):
            if node in parents:
                self.count_verified(depth, depth < len(path))

    def stats(self, seconds: Mapping[str, float], tokens: Sequence[int]) -> Stats:
        drafted, accepted = self._drafted.total(), self._accepted.total()
        decode_seconds = self._last_token - self._first_token
        predicted = foreseen(self._prediction, tokens) if self._prediction else 0
        return Stats(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            new_tokens=len(tokens),
            steps=self._steps,
            drafted=drafted,
            accepted=accepted,
            acceptance_rate=_ratio(accepted, drafted),
            tokens_per_step=_ratio(len(tokens), self._steps),
            tokens_per_second=_ratio(len(tokens) - 1, decode_seconds),
            prefill_seconds=self._first_token - self._started,
            decode_seconds=decode_seconds,
            alpha=_ratio(self._accepted_at.total(), self._tried_at.total()),
            acceptance_by_depth=[
                self._accepted_at[depth] / tried for depth, tried in sorted(self._tried_at.items())
            ],
            drafters={
                name: DrafterStats(self._drafted[name], self._accepted[name], spent)
                for name, spent in {**dict.fromkeys(self._drafted, 0.0), **seconds}.items()
            },
            pass_seconds=self._pass_clock() - self._first_pass,
            accepted_prediction_tokens=predicted,
            rejected_prediction_tokens=len(self._prediction) - predicted,
        )


def _ratio(above: float, below: float) -> float:
    return above / below if below else 0.0
