"""Compiles grammars for one tokenizer, and keeps those that were used last."""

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

_KEPT_GRAMMARS, _KEPT_BYTES = 16, 256 << 20
_KEPT_VERDICTS = 4096
_DOUBT_SECONDS = 60  # After which a crash is forgotten, since a lack of memory may have caused it.
_LEAST_BYTES = 64 << 20  # That a worker may grow by, however little memory is free.


@dataclass(frozen=True)
class Limits:
    seconds: float  # Of CPU time, for one call.
    bytes: int  # Of growth, for the worker's whole life.

    def now(self) -> dict[str, float]:
        room = max(free_memory() // 2, _LEAST_BYTES)
        return {"seconds": self.seconds, "bytes": min(self.bytes, room)}


# docs/limits.md states these.
COMPILING = Limits(10, 256 << 20)
MATCHING = Limits(2, 512 << 20)
DRAFTING = Limits(0.5, 128 << 20)


class Compiled:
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
        """Gives the refusal, if there is one."""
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
        self._kept: OrderedDict[bytes, Compiled] = OrderedDict()  # The least recently used first.
        self._verdicts: dict[bytes, tuple[GrammarError | None, float]] = {}  # And when.
        self._lock = threading.Lock()

    def compile(self, grammar: str) -> Compiled:
        """Raises `NotReadyError` if the caller cannot wait, and the outcome is not known yet."""
        key = _digest(grammar)
        with self._lock:
            self._require_no_refusal(key)
            compiled = self._kept.get(key)
            if not (compiled and compiled.usable and compiled.done) and not seconds_left():
                raise NotReadyError
            if compiled is None or not compiled.usable:
                compiled = self._kept[key] = Compiled(self._started().branch(), grammar)
            self._kept.move_to_end(key)
        try:
            return self._finish(key, compiled)
        finally:
            self._evict()

    def check(self, grammar: str) -> None:
        """Raises what `compile` would, but keeps no worker."""
        key = _digest(grammar)
        with self._lock:
            self._require_no_refusal(key)
            if key in self._verdicts:
                return
            if not seconds_left():
                raise NotReadyError
            trial = Compiled(self._started().branch(), grammar)
        self._finish(key, trial)

    def _finish(self, key: bytes, compiled: Compiled) -> Compiled:
        refusal = compiled.wait()
        with self._lock:
            if len(self._verdicts) >= _KEPT_VERDICTS:
                self._verdicts.clear()
            self._verdicts[key] = refusal, time.monotonic()
        if refusal:
            raise copy.copy(refusal)
        return compiled

    def _require_no_refusal(self, key: bytes) -> None:
        refusal, when = self._verdicts.get(key, (None, 0))
        if isinstance(refusal, WorkerEndedError) and time.monotonic() > when + _DOUBT_SECONDS:
            del self._verdicts[key]
        elif refusal:
            raise copy.copy(refusal)  # A traceback would keep its whole request alive.

    def _evict(self) -> None:
        with self._lock:
            kept = self._kept = OrderedDict(item for item in self._kept.items() if item[1].usable)
            while len(kept) > _KEPT_GRAMMARS or sum(c.bytes for c in kept.values()) > _KEPT_BYTES:
                kept.popitem(last=False)

    def _started(self) -> Channel:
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
                    cure="Leave it out, or pick another model.",
                ) from error
            self._worker = worker
        return self._worker


def _digest(grammar: str) -> bytes:
    return sha256(grammar.encode(errors="surrogatepass")).digest()
