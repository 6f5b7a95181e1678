"""Compiles grammars for one tokenizer, with an LRU cache."""

import copy
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from hashlib import sha256

from foredraft.core.errors import GrammarError, ModelError
from foredraft.core.machine import free_memory
from foredraft.core.pausing import NotReadyError, seconds_left
from foredraft.grammar.channel import Channel, WorkerEndedError

_MAX_CACHED_GRAMMARS, _MAX_CACHED_BYTES = 16, 256 << 20
_MAX_CACHED_OUTCOMES = 4096
_CRASH_EXPIRY_SECONDS = 60  # A crash is cached only briefly, since low memory may have caused it.
_MIN_GROWTH_BYTES = 64 << 20  # Allowed to a worker, however little memory is free.


@dataclass(frozen=True)
class WorkerLimits:
    seconds: float  # Of CPU time, for one call.
    bytes: int  # Of growth, for the worker's whole life.

    def now(self) -> dict[str, float]:
        """Lowered to fit the memory that is free."""
        room = max(free_memory() // 2, _MIN_GROWTH_BYTES)
        return {"seconds": self.seconds, "bytes": min(self.bytes, room)}


# docs/limits.md states these.
COMPILING = WorkerLimits(10, 256 << 20)
MATCHING = WorkerLimits(2, 512 << 20)
DRAFTING = WorkerLimits(0.5, 128 << 20)


class CompiledGrammar:
    """A worker that holds one grammar. Threads that want the same one wait for one compilation."""

    def __init__(self, channel: Channel, grammar: str) -> None:
        self.channel, self.bytes = channel, 0
        self._grammar: str | None = grammar  # Until it is compiled.
        self._error: GrammarError | None = None
        self._lock = threading.Lock()

    @property
    def done(self) -> bool:
        return self._grammar is None

    @property
    def usable(self) -> bool:
        """A worker that has compiled its grammar sends nothing more, until it ends."""
        return not self.done or not (self._error or self.channel.is_readable())

    def wait(self) -> GrammarError | None:
        """Returns the compile error, if there is one."""
        with self._lock:
            if self._grammar is not None:
                self._error = WorkerEndedError()  # What other threads get, if Ctrl-C ends this.
                try:
                    self.channel.send(grammar=self._grammar, **COMPILING.now())
                    self.bytes, self._error = self.channel.receive()[0]["bytes"], None
                except GrammarError as error:
                    self._error = copy.copy(error)
                finally:
                    self._grammar = None
        return self._error


class Compiler:
    def __init__(
        self, tokenizer: Callable[[], str], vocabulary: int, end_tokens: Collection[int]
    ) -> None:
        """`tokenizer` gives its tokenizer.json, and is called when the first grammar comes."""
        self.end_tokens = frozenset(end_tokens)
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._worker: Channel | None = None
        self._cache: OrderedDict[bytes, CompiledGrammar] = OrderedDict()  # The oldest use first.
        self._outcomes: dict[bytes, tuple[GrammarError | None, float]] = {}  # And when.
        self._lock = threading.Lock()

    def compile(self, grammar: str) -> CompiledGrammar:
        """Raises `NotReadyError` if the caller cannot wait, and the outcome is not known yet."""
        key = _digest(grammar)
        with self._lock:
            self._raise_cached_error(key)
            compiled = self._cache.get(key)
            if not (compiled and compiled.usable and compiled.done) and not seconds_left():
                raise NotReadyError
            if compiled is None or not compiled.usable:
                compiled = self._cache[key] = CompiledGrammar(
                    self._tokenizer_worker().branch(), grammar
                )
            self._cache.move_to_end(key)
        try:
            return self._finish(key, compiled)
        finally:
            self._evict()

    def check(self, grammar: str) -> None:
        """Raises what `compile` would, but keeps no worker."""
        key = _digest(grammar)
        with self._lock:
            self._raise_cached_error(key)
            if key in self._outcomes:
                return
            if not seconds_left():
                raise NotReadyError
            trial = CompiledGrammar(self._tokenizer_worker().branch(), grammar)
        self._finish(key, trial)

    def _finish(self, key: bytes, compiled: CompiledGrammar) -> CompiledGrammar:
        failure = compiled.wait()
        with self._lock:
            if len(self._outcomes) >= _MAX_CACHED_OUTCOMES:
                self._outcomes.clear()
            self._outcomes[key] = failure, time.monotonic()
        if failure:
            raise copy.copy(failure)
        return compiled

    def _raise_cached_error(self, key: bytes) -> None:
        failure, when = self._outcomes.get(key, (None, 0))
        expired = time.monotonic() > when + _CRASH_EXPIRY_SECONDS
        if isinstance(failure, WorkerEndedError) and expired:
            del self._outcomes[key]
        elif failure:
            raise copy.copy(failure)  # A traceback would keep its whole request alive.

    def _evict(self) -> None:
        with self._lock:
            cache = self._cache = OrderedDict(
                item for item in self._cache.items() if item[1].usable
            )
            while (
                len(cache) > _MAX_CACHED_GRAMMARS
                or sum(c.bytes for c in cache.values()) > _MAX_CACHED_BYTES
            ):
                cache.popitem(last=False)

    def _tokenizer_worker(self) -> Channel:
        if self._worker is None or self._worker.is_readable():
            tokenizer, ends = self._tokenizer(), sorted(self.end_tokens) or None
            try:
                worker = Channel.to_new_worker()
                worker.send(tokenizer=tokenizer, n_vocab=self._vocabulary, eos_token=ends)
                self.end_tokens = frozenset(worker.receive()[0]["end_tokens"])
            except (OSError, WorkerEndedError) as error:
                raise ModelError(
                    "The process that runs grammars did not start. Check that this program may "
                    "start Python, and that memory is free."
                ) from error
            except GrammarError as error:
                raise GrammarError(
                    f"llguidance cannot read this model's tokenizer: {error.reason}",
                    cure="Remove it, or pick another model.",
                ) from error
            self._worker = worker
        return self._worker


def _digest(grammar: str) -> bytes:
    return sha256(grammar.encode(errors="surrogatepass")).digest()
