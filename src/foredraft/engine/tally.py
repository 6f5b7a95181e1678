"""Counts a request's guesses."""

from collections import Counter
from collections.abc import Mapping

from foredraft.core.draft import ROOT, Draft, Verdict
from foredraft.core.results import DrafterStats, Stats


class Tally:
    def __init__(self, prompt_tokens: int, cached_tokens: int, started: float) -> None:
        self._prompt_tokens, self._cached_tokens = prompt_tokens, cached_tokens
        self._started = self._first_token = self._last_token = started
        self._steps = self._tokens = 0
        self._drafted: Counter[str] = Counter()
        self._accepted: Counter[str] = Counter()
        self._tried_at: Counter[int] = Counter()
        self._accepted_at: Counter[int] = Counter()

    def record(self, draft: Draft, verdict: Verdict, emitted: int, last: bool, now: float) -> None:
        """In the last step, guesses deeper than `emitted` lie past the stop, and do not count."""
        if not self._steps:
            self._first_token = now
        self._last_token = now
        self._steps += 1
        self._tokens += emitted
        for guess, depth in zip(draft.guesses, draft.depths(), strict=True):
            self._drafted[guess.drafter] += depth <= emitted or not last
        parents = {guess.parent for guess in draft.guesses}
        self._tried_at.update(
            i for i, n in enumerate([ROOT, *verdict.path][:emitted]) if n in parents
        )
        for depth, node in enumerate(verdict.path[:emitted]):
            self._accepted[draft.guesses[node].drafter] += 1
            self._accepted_at[depth] += 1

    def stats(self, seconds: Mapping[str, float]) -> Stats:
        drafted, accepted = self._drafted.total(), self._accepted.total()
        decode_seconds = self._last_token - self._first_token
        return Stats(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            new_tokens=self._tokens,
            steps=self._steps,
            drafted=drafted,
            accepted=accepted,
            acceptance_rate=_ratio(accepted, drafted),
            tokens_per_step=_ratio(self._tokens, self._steps),
            tokens_per_second=_ratio(self._tokens - 1, decode_seconds),
            prefill_seconds=self._first_token - self._started,
            decode_seconds=decode_seconds,
            alpha=_ratio(accepted, self._tried_at.total()),
            acceptance_by_depth=[
                self._accepted_at[depth] / tried for depth, tried in sorted(self._tried_at.items())
            ],
            drafters={
                name: DrafterStats(self._drafted[name], self._accepted[name], spent)
                for name, spent in {**dict.fromkeys(self._drafted, 0.0), **seconds}.items()
            },
        )


def _ratio(above: float, below: float) -> float:
    return above / below if below else 0.0
