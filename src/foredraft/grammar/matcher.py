"""A client of an llguidance matcher in a worker. It rolls back and advances to any tokens."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from foredraft.core.contracts import shared_prefix
from foredraft.core.pausing import NotReadyError, seconds_left
from foredraft.grammar.channel import Channel, WorkerEndedError
from foredraft.grammar.compiler import CompiledGrammar, WorkerLimits

# A step that had to wait is verified again, so this covers the longest draft and the most beams.
_MAX_CACHED_RESULTS = 320

Query = Literal["mask", "forced"]


@dataclass(frozen=True)
class MatchResult:
    mask: bytes  # A bit for each token that may come next.
    forced: list[int] | None  # The tokens that must come next. None if the grammar is complete.


class MatcherWorker:
    """One process for the sequences of one request. It lasts while it has matchers.

    Its matchers share llguidance's lexer, and so its caches, its budget and its first error.
    """

    def __init__(self, compiled: CompiledGrammar, limits: WorkerLimits) -> None:
        self._compiled, self._limits = compiled, limits
        self._channel: Channel | None = None
        self._matchers = 0  # That are open.

    def fresh_copy(self) -> "MatcherWorker":
        return MatcherWorker(self._compiled, self._limits)

    def new_matcher(self) -> Channel:
        channel = self._branch()
        self._matchers += 1
        return channel

    def close_matcher(self, channel: Channel) -> None:
        channel.close()
        self._matchers -= 1
        if not self._matchers and self._channel:
            self._channel.close()
            self._channel = None

    def _branch(self) -> Channel:
        if self._channel:
            with suppress(WorkerEndedError):
                return self._channel.branch()
        self._channel = self._compiled.channel.branch()
        self._channel.send(**self._limits.now())
        return self._channel.branch()


class Matcher:
    """Unusable after a `GrammarError`."""

    def __init__(self, worker: MatcherWorker, end_tokens: Collection[int]) -> None:
        self.deepest = 0  # The most tokens that it has parsed.
        self._worker, self._end_tokens = worker, frozenset(end_tokens)
        self._channel: Channel | None = None
        self._parsed: list[int] = []
        self._results: dict[int, MatchResult | None] = {}
        self._pending: tuple[int, list[int]] | None = None  # Its key, and the tokens sent.
        self._overdue = False

    def query(self, query: Query, tokens: list[int]) -> MatchResult | None:
        """None if the grammar does not allow these tokens, or they hold an end token."""
        if not self._end_tokens.isdisjoint(tokens):
            return None
        key = hash((query, *tokens))
        while key not in self._results:
            channel = self._channel = self._channel or self._worker.new_matcher()
            if self._pending is None:
                shared = shared_prefix(self._parsed, tokens)
                back, fresh = len(self._parsed) - shared, tokens[shared:]
                channel.send(back=back, tokens=fresh, want=query)
                del self._parsed[shared:]
                self._pending, self._overdue = (key, fresh), False
            # A reply that has held up one step does not hold up the next.
            if not channel.is_readable(0 if self._overdue else seconds_left()):
                self._overdue = True
                raise NotReadyError
            self._receive(channel, *self._pending)
        self._results[key] = result = self._results.pop(key)
        return result

    def close(self) -> None:
        if self._channel:
            self._worker.close_matcher(self._channel)
        self._channel = None
        self._results.clear()

    def _receive(self, channel: Channel, key: int, sent: list[int]) -> None:
        fields, mask = channel.receive()
        self._pending = None
        self._parsed += sent[: fields["consumed"]]
        self.deepest = max(self.deepest, len(self._parsed))
        allowed = fields["consumed"] == len(sent)
        self._results[key] = MatchResult(mask, fields["forced"]) if allowed else None
        if len(self._results) > _MAX_CACHED_RESULTS:
            del self._results[next(iter(self._results))]
