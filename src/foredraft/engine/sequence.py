"""One sequence being decoded."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from foredraft.core.batching import PassInput
from foredraft.core.contracts import Cache, HiddenStateReader, PassOutput, Segment, Verifier
from foredraft.core.draft import ROOT, Budget, Draft, Logits, Verdict
from foredraft.core.errors import GrammarError
from foredraft.core.pausing import NotReadyError
from foredraft.core.results import Origin
from foredraft.core.sampling import Sampler, SeededDice
from foredraft.core.scores import logprob_of
from foredraft.drafters.passes import BatchedDrafter, Drafting
from foredraft.engine.answer import Answer

_MOST_NOISE_AHEAD = 8  # Positions. Each takes four bytes for each token of the vocabulary.


@dataclass(eq=False)
class TokenSequence:
    sampler: Sampler  # It holds the text, which the drafter reads and the answer adds to.
    cache: Cache
    drafter: BatchedDrafter | None
    verifier: Verifier
    answer: Answer
    _drafting: bool = True
    _draft: Draft = field(default_factory=Draft)  # Of the pass under way,
    _fed: int = 0  # in which it follows this many tokens of the text.

    @property
    def text(self) -> list[int]:
        return self.sampler.text

    @property
    def decoding(self) -> bool:
        return bool(self.answer.pieces)

    def due(self, budget: int) -> int:
        return min(len(self.text) - self.cache.length, 1 if self.decoding else budget)

    def draft(self, tokens: int, budget: Callable[[int], Budget]) -> Drafting[PassInput]:
        depth = self.answer.max_length - len(self.text) - 1
        self._draft, self._fed = Draft(), tokens
        # Nothing delays the first token, and the last needs no draft.
        if self.drafter and self._drafting and self.decoding and depth:
            if not self.drafter.prepare():
                raise NotReadyError
            self._draft = (yield from self.drafter.propose(budget(depth))).within(depth)
            self.cache.commit([])  # Drops what a self-draft left pending.
        segment = segment_for(self.cache, self.text, tokens, self._draft)
        if segment.outputs and self.verifier.coupled:
            # For this step's tokens, and for the drafters in the next.
            ahead = 2 * (1 + len(self._draft.guesses))
            self.sampler.prefetch_noise(min(ahead, depth + 1, _MOST_NOISE_AHEAD))
        return PassInput([segment], layers=layers_for(self._readers))

    def verify(self, output: PassOutput, clock: Callable[[], float]) -> int:
        if not len(logits := output.logits):
            commit(self.cache, range(self._fed), output, self._readers)
            return 0
        try:
            verdict = self._verdict(logits)
        except GrammarError:
            if not self._draft.guesses:
                raise
            # It may have failed at a draft token that plain decoding never comes to.
            self._draft, self._drafting = Draft(), False
            verdict = self._verdict(logits)
        logits = logits[: 1 + len(self._draft.guesses)]
        path = [*range(self._fed), *(self._fed + node for node in verdict.path)]
        commit(self.cache, path, output, self._readers)
        if self.drafter and self._drafting:
            self.drafter.observe(self._draft, verdict, logits)
        return self._emit(self._draft, verdict, logits, clock())

    @property
    def _readers(self) -> Sequence[HiddenStateReader]:
        return self.drafter.readers if self.drafter and self._drafting else ()

    def _verdict(self, logits: Logits) -> Verdict:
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


def segment_for(cache: Cache, text: list[int], tokens: int, draft: Draft) -> Segment:
    """The next uncached tokens of a text and, if they complete it, a draft after them."""
    complete = cache.length + tokens == len(text)
    return Segment(
        cache,
        [*text[cache.length : cache.length + tokens], *(guess.token for guess in draft.guesses)],
        [*range(-1, tokens - 1), *(tokens + guess.parent for guess in draft.guesses)],
        outputs=1 + len(draft.guesses) if complete else 0,
    )


def layers_for(readers: Sequence[HiddenStateReader]) -> list[str]:
    return [layer for reader in readers for layer in reader.layers]


def commit(
    cache: Cache,
    path: Sequence[int],
    output: PassOutput,
    readers: Sequence[HiddenStateReader],
    first: int = 0,
) -> None:
    """Keeps a branch of a pass in the KV cache, and gives its hidden states to the drafters.

    `first` is the cache's first token in the output.
    """
    start = cache.length
    cache.commit(path)
    for reader in readers:
        hidden = {layer: output.hidden[layer][first:][list(path)] for layer in reader.layers}
        reader.observe_hidden(start, cache.tokens[start:], hidden)
