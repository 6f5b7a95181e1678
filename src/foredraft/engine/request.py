"""One text being written, and when it ends."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from foredraft.core.contracts import Cache, Drafter, Verifier
from foredraft.core.draft import ROOT, Draft, Verdict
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
    pieces: list[Piece] = field(default_factory=list)
    result: Result | None = None

    @property
    def text(self) -> list[int]:
        return self.sampler.text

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
        if ended or self.transcript.stopped:
            return "stop"
        return "length" if full else None
