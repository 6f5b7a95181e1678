"""One text being written, and when it ends."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from foredraft.core.contracts import Cache, Drafter, Segment, Verifier
from foredraft.core.draft import ROOT, Budget, Draft, Logits, Verdict
from foredraft.core.results import FinishReason, Origin, Piece, Result
from foredraft.core.sampling import Sampler
from foredraft.engine.tally import Tally
from foredraft.engine.transcript import Transcript


@dataclass(eq=False)
class Request:
    sampler: Sampler  # It holds the text, which the drafter reads too.
    cache: Cache
    drafter: Drafter | None
    verifier: Verifier
    transcript: Transcript
    tally: Tally
    end_tokens: Collection[int]
    max_length: int  # Of prompt and output together.
    forced_end: bool = False  # An end token in the last place was not the model's choice.
    pieces: list[Piece] = field(default_factory=list)
    result: Result | None = None
    _draft: Draft = field(default_factory=Draft)  # Of the pass under way,
    _fed: int = 0  # in which it follows this many tokens of the text.

    @property
    def text(self) -> list[int]:
        return self.sampler.text

    @property
    def decoding(self) -> bool:
        return bool(self.pieces)

    def due(self, spare: int) -> int:
        return min(len(self.text) - self.cache.length, 1 if self.pieces else spare)

    def extend(self, rows: int, plan: Callable[[int], Budget]) -> list[Segment]:
        depth = self.max_length - len(self.text) - 1
        self._draft, self._fed = Draft(), rows
        # Nothing delays the first token, and the last needs no guess.
        if self.drafter and self.pieces and depth:
            self._draft = self.drafter.propose(plan(depth)).within(depth)
            self.cache.commit([])  # Drops what a self-draft left pending.
        return [drafted(self.cache, self.text, rows, self._draft)]

    def settle(self, logits: Logits, clock: Callable[[], float]) -> int:
        if not len(logits):
            self.cache.commit(range(self._fed))
            return 0
        verdict = self.verifier.verify(self._draft, logits, self.sampler)
        self.cache.commit([*range(self._fed), *(self._fed + node for node in verdict.path)])
        if self.drafter:
            self.drafter.observe(self._draft, verdict, logits)
        return self.accept(self._draft, verdict, clock())

    def accept(self, draft: Draft, verdict: Verdict, now: float) -> int:
        """Emit a step's tokens as far as the first reason to stop, and count them."""
        last = verdict.path[-1] if verdict.path else ROOT
        ending: Origin = "correction" if draft.children(last) else "bonus"
        tokens: list[tuple[int, Origin]] = [(token, "guess") for token in draft.branch(last)]
        tokens.append((verdict.next_token, ending if draft.guesses else "plain"))

        reason, before = None, len(self.pieces)
        for token, origin in tokens:
            if reason := self._emit(token, origin):
                break
        emitted = len(self.pieces) - before
        self.tally.record(draft, verdict, emitted, reason is not None, now)
        if reason:
            self.result = Result(
                "".join(piece.text for piece in self.pieces),
                [piece.token_id for piece in self.pieces],
                reason,
                self.tally.stats(self.drafter.seconds if self.drafter else {}),
            )
            self.pieces[-1] = replace(self.pieces[-1], result=self.result)
        return emitted

    def _emit(self, token: int, origin: Origin) -> FinishReason | None:
        self.text.append(token)
        ended, full = token in self.end_tokens, len(self.text) >= self.max_length
        text = "" if ended else self.transcript.add(token)
        if ended or full:
            text += self.transcript.finish()
        self.pieces.append(Piece(text, token, origin))
        if (ended and not (full and self.forced_end)) or self.transcript.stopped:
            return "stop"
        return "length" if full else None


def drafted(cache: Cache, text: list[int], rows: int, draft: Draft) -> Segment:
    """The next uncached rows of a text and, if they complete it, a draft after them."""
    complete = cache.length + rows == len(text)
    return Segment(
        cache,
        [*text[cache.length : cache.length + rows], *(guess.token for guess in draft.guesses)],
        [*range(-1, rows - 1), *(rows + guess.parent for guess in draft.guesses)],
        outputs=1 + len(draft.guesses) if complete else 0,
    )
