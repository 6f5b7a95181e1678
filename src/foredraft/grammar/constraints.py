"""A grammar as a token mask on the target's logits, and as one on the drafters'.

The two never share a matcher. llguidance gives each a budget that depends on all that it has
parsed, so draft tokens could otherwise make a request fail that plain decoding answers.
"""

import math
from contextlib import nullcontext, suppress

import numpy as np

from foredraft.core.draft import Logits
from foredraft.core.errors import GrammarError
from foredraft.core.pausing import NotReadyError, waiting_at_most
from foredraft.core.scores import beside
from foredraft.grammar.channel import WorkerEndedError
from foredraft.grammar.compiler import DRAFTING, MATCHING, Compiler
from foredraft.grammar.matcher import Matcher, MatcherWorker, MatchResult, Query


class Grammar:
    """One request's grammar, in llguidance's Lark or JSON. Its sequences share two workers."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._workers: dict[Compiler, tuple[MatcherWorker, MatcherWorker]] = {}

    def compile(self, compiler: Compiler) -> tuple[MatcherWorker, MatcherWorker]:
        if compiler not in self._workers:
            compiled = compiler.compile(self._text)
            self._workers[compiler] = (
                MatcherWorker(compiled, MATCHING),
                MatcherWorker(compiled, DRAFTING),
            )
        return self._workers[compiler]

    def constraint(self, compiler: Compiler, start: int) -> "TargetConstraint":
        """For one sequence, whose output begins at position `start`."""
        target, drafts = self.compile(compiler)
        ends = compiler.end_tokens
        return TargetConstraint(target, ends, start, DraftConstraint(drafts, ends, start))


class TargetConstraint:
    """Its matcher computes a mask before each token, as in plain decoding."""

    def __init__(
        self,
        worker: MatcherWorker,
        end_tokens: frozenset[int],
        start: int,
        for_drafts: "DraftConstraint",
    ) -> None:
        self.end_tokens, self.for_drafts = end_tokens, for_drafts
        self._worker, self._start = worker, start
        self._matcher = Matcher(worker, end_tokens)
        self._retried = False

    def __call__(self, scores: Logits, text: list[int]) -> None:
        # Otherwise it is a forced first token, or a draft token that the target never reaches.
        if len(text) >= self._start and (result := self._mask(text[self._start :])):
            _apply(result.mask, scores)

    def close(self) -> None:
        self._matcher.close()
        self.for_drafts.close()

    def _mask(self, tokens: list[int]) -> MatchResult | None:
        matcher = self._matcher
        try:
            for end in range(matcher.deepest + 1, len(tokens)):  # After a fresh start.
                if matcher.query("mask", tokens[:end]) is None:
                    return None
            return matcher.query("mask", tokens)
        except GrammarError as error:
            # Another branch or another sequence may have been the cause, so it parses again. After
            # a crash the sequences still share a worker, or each might take all the memory allowed.
            matcher.close()
            crashed = isinstance(error, WorkerEndedError)
            self._matcher = Matcher(
                self._worker if crashed else self._worker.fresh_copy(), self.end_tokens
            )
            if self._retried:
                raise
        self._retried = True
        return self._mask(tokens)


class DraftConstraint:
    """It constrains nothing while its worker is slow, or once its matcher has failed."""

    def __init__(self, worker: MatcherWorker, end_tokens: frozenset[int], start: int) -> None:
        self._end_token, self._start = min(end_tokens), start
        self._matcher: Matcher | None = Matcher(worker, end_tokens)
        self.patient = False  # Always wait for the worker: set when drafts affect the output.
        self._forced: tuple[int, list[int]] = (0, [])  # A position, and a text forced from there.

    def __call__(self, scores: Logits, text: list[int]) -> None:
        if result := self._query("mask", text):
            _apply(result.mask, scores)

    def forced(self, text: list[int]) -> int | None:
        """The next token, if the grammar leaves no choice."""
        first, known = self._forced
        if first <= len(text) < len(known) and known[: len(text)] == text:
            return known[len(text)]
        if (result := self._query("forced", text)) is None or result.forced == []:
            return None
        if result.forced is None:
            return self._end_token
        self._forced = len(text), text + result.forced
        return result.forced[0]

    def close(self) -> None:
        if self._matcher:
            self._matcher.close()
        self._matcher = None

    def _query(self, query: Query, text: list[int]) -> MatchResult | None:
        if self._matcher and len(text) >= self._start:
            try:
                waiting = waiting_at_most(math.inf) if self.patient else nullcontext()
                with waiting, suppress(NotReadyError):
                    return self._matcher.query(query, text[self._start :])
            except (GrammarError, OSError):
                self.close()
        return None


def _apply(mask: bytes, scores: Logits) -> None:
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(scores), bitorder="little")
    allowed = beside(scores, bits == 1)
    scores[~allowed] = -math.inf
    if float(scores.max()) == -math.inf:  # The grammar overrides earlier constraints.
        scores[allowed] = 0
