"""Builds the n-gram table on a thread, while no request wants the machine."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from foredraft.core.errors import whereabouts
from foredraft.engine.scheduler import Scheduler
from foredraft.requests.drafters import uses_ngrams
from foredraft.runner import Runner
from foredraft.warm_up.building import building, missing_tokens

IDLE_SECONDS = 10.0  # Since the last request.
MIN_WEIGHT_BYTES = 200_000_000  # A smaller model's passes are too quick to gain from the table.

log = logging.getLogger("foredraft")


@contextmanager
def warming_up_when_idle(runner: Runner, others: Sequence[Runner] = ()) -> Iterator[None]:
    """A request to the model, or to one of the `others`, interrupts the pass under way. Only the
    native runtime allows that."""
    models = runner.models
    able = models.target_spec.native_loader and runner.target.weight_bytes >= MIN_WEIGHT_BYTES
    if not (able and uses_ngrams(runner.method, models) and missing_tokens(runner)):
        yield
        return
    log.info("Idle time goes to warming up this model's drafter, once. --no-warm-up stops that.")
    builder = _IdleBuilder(runner, [each.scheduler for each in (runner, *others)])
    thread = threading.Thread(target=builder.run, name="foredraft-warm-up", daemon=True)
    thread.start()
    try:
        yield
    finally:
        builder.stop()
        thread.join()


class _IdleBuilder:
    def __init__(self, runner: Runner, schedulers: Sequence[Scheduler]) -> None:
        self._runner, self._schedulers = runner, schedulers
        self._core = runner.models.runtimes.core
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._stepping = False  # No pass of a request's can be running, so one may be interrupted.
        self._wanted = False  # A request has come since the engine was claimed.

    def run(self) -> None:
        try:
            while not self._stopped.wait(IDLE_SECONDS / 10) and not self._build():
                pass
        except Exception as error:
            log.warning("The warm-up has stopped, which costs only speed: %s", whereabouts(error))

    def stop(self) -> None:
        self._stopped.set()
        self._interrupt()

    def _build(self) -> bool:
        """For as long as the machine is idle. True once the table is whole."""
        with closing(building(self._runner)) as passes, suppress(InterruptedError):
            while True:
                with self._engine() as idle:
                    if not idle or self._stopped.is_set():
                        break
                    if next(passes, None) is None:
                        return True
        return False

    @contextmanager
    def _engine(self) -> Iterator[bool]:
        with ExitStack() as held:
            claims = (each.while_idle(IDLE_SECONDS, self._interrupt) for each in self._schedulers)
            idle = all(map(held.enter_context, claims))
            with self._lock:
                self._stepping = idle = idle and not self._wanted
            try:
                yield idle
            finally:
                with self._lock:
                    self._stepping = self._wanted = False
                    self._core.interrupted = False

    def _interrupt(self) -> None:
        with self._lock:
            self._wanted = True
            self._core.interrupted = self._stepping
