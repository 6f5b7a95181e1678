"""One text being written."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

from foredraft.core.contracts import Cache, Segment, TimedDrafter, Verifier
from foredraft.core.draft import ROOT, Budget, Draft, Logits, Verdict
from foredraft.core.errors import GrammarError
from foredraft.core.pausing import NotReadyError
from foredraft.core.results import Origin
from foredraft.core.sampling import Sampler, SeededDice
from foredraft.core.scores import logprob_of
from foredraft.engine.answer import Answer


@dataclass(eq=False)
class TokenSequence:
    sampler: Sampler  # It holds the text, which the drafter reads and the answer adds to.
    cache: Cache
    drafter: TimedDrafter | None
    verifier: Verifier
    answer: Answer
    # Does a slice of what the drafter must do before it can propose, and says if that is all.
    prepare_drafter: Callable[[], bool] = lambda: True
    _drafting: bool = True
    _draft: Draft = field(default_factory=Draft)  # Of the pass under way,
    _fed: int = 0  # in which it follows this many tokens of the text.

    @property
    def text(self) -> list[int]:
        return self.sampler.text

    @property
    def decoding(self) -> bool:
        return bool(self.answer.pieces)

    def due(self, spare: int) -> int:
        return min(len(self.text) - self.cache.length, 1 if self.decoding else spare)

    def extend(self, rows: int, plan: Callable[[int], Budget]) -> list[Segment]:
        depth = self.answer.max_length - len(self.text) - 1
        self._draft, self._fed = Draft(), rows
        # Nothing delays the first token, and the last needs no guess.
        if self.drafter and self._drafting and self.decoding and depth:
            if not self.prepare_drafter():
                raise NotReadyError
            self._draft = self.drafter.propose(plan(depth)).within(depth)
            self.cache.commit([])  # Drops what a self-draft left pending.
        return [drafted(self.cache, self.text, rows, self._draft)]

    def settle(self, logits: Logits, clock: Callable[[], float]) -> int:
        if not len(logits):
            self.cache.commit(range(self._fed))
            return 0
        try:
            verdict = self._verify(logits)
        except GrammarError:
            if not self._draft.guesses:
                raise
            # It may have failed at a draft token that plain decoding never comes to.
            self._draft, self._drafting = Draft(), False
            verdict = self._verify(logits)
        logits = logits[: 1 + len(self._draft.guesses)]
        self.cache.commit([*range(self._fed), *(self._fed + node for node in verdict.path)])
        if self.drafter and self._drafting:
            self.drafter.observe(self._draft, verdict, logits)
        return self._emit(self._draft, verdict, logits, clock())

    def _verify(self, logits: Logits) -> Verdict:
        dice = self.sampler.dice
        with dice.undone_on_error() if isinstance(dice, SeededDice) else nullcontext():
            rows = logits[: 1 + len(self._draft.guesses)]
            return self.verifier.verify(self._draft, rows, self.sampler)

    def _emit(self, draft: Draft, verdict: Verdict, logits: Logits, now: float) -> int:
        """A step's tokens as far as the first reason to stop. It counts them."""
        answer, rows = self.answer, [0, *(node + 1 for node in verdict.path)]
        last = verdict.path[-1] if verdict.path else ROOT
        ending: Origin = "correction" if draft.children(last) else "bonus"
        accepted = [draft.guesses[node] for node in verdict.path]
        tokens: list[tuple[int, Origin, str]] = [(g.token, "guess", g.drafter) for g in accepted]
        tokens.append((int(verdict.next_token), ending if draft.guesses else "plain", ""))

        reason, before, wanted = None, len(answer.pieces), answer.alternatives
        for row, (token, origin, drafter) in zip(rows, tokens, strict=True):
            logprob = None if wanted is None else logprob_of(logits[row], token, wanted)
            if reason := answer.add(token, origin, drafter, logprob):
                break
        emitted = len(answer.pieces) - before
        answer.counter.record(draft, verdict, emitted, reason is not None, now)
        if reason:
            answer.conclude(reason, self.drafter.seconds if self.drafter else {})
        return emitted


def drafted(cache: Cache, text: list[int], rows: int, draft: Draft) -> Segment:
    """The next uncached rows of a text and, if they complete it, a draft after them."""
    complete = cache.length + rows == len(text)
    return Segment(
        cache,
        [*text[cache.length : cache.length + rows], *(guess.token for guess in draft.guesses)],
        [*range(-1, rows - 1), *(rows + guess.parent for guess in draft.guesses)],
        outputs=1 + len(draft.guesses) if complete else 0,
    )
