"""Continuous batching: requests from any thread join and leave between the engine's steps.

The engine needs no thread of its own. Whoever waits for a token takes a step for everyone.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from foredraft.api.admission import Admission, Load
from foredraft.api.launcher import Launcher, Task
from foredraft.api.orders import Order
from foredraft.core.contracts import Job
from foredraft.core.errors import ForedraftError
from foredraft.core.pausing import Sliced, advanced
from foredraft.core.results import Piece
from foredraft.engine.loop import Engine

_LEAD = 32  # A stream that is this many pieces ahead of its reader pauses.

# It hears each step's pieces, or what went wrong, on the thread that took the step.
Listener = Callable[[list[Piece] | Exception], None]

log = logging.getLogger("foredraft")


class Ticket:
    def __init__(self, scheduler: "Scheduler", order: Order, listener: Listener) -> None:
        self.order, self.listener = order, listener
        self.prefill_size: int | None = None  # As it was when the ticket was first considered.
        self.starting: Sliced[Task] | None = None  # While its encoder is at work.
        self.task: Task | None = None
        self.sent = 0  # Pieces.
        self.ended = False
        self.paused: Callable[[], bool] = bool
        self._scheduler = scheduler

    def cancel(self) -> None:
        self.ended = True
        self._scheduler.tidy()


class Scheduler:
    def __init__(
        self, engine: Engine, launcher: Launcher, admission: Admission, max_batch: int
    ) -> None:
        self.max_batch = max_batch
        self._engine, self._launcher, self._admission = engine, launcher, admission
        self._queue: deque[Ticket] = deque()
        self._started: list[Ticket] = []
        self._changed = threading.Condition()
        self._taken = False  # The engine and the two lists above belong to whoever set this.
        self._claims = 0  # Threads that wait to have it for something other than a step.
        self._server: threading.Thread | None = None

    @property
    def alive(self) -> bool:
        """Whether the thread of `serving` is at work."""
        return bool((thread := self._server) and thread.is_alive())

    @property
    def waiting(self) -> int:
        return sum(not ticket.ended for ticket in self._queue.copy())

    @property
    def running(self) -> int:
        return sum(not ticket.ended for ticket in self._started)

    def submit(self, order: Order, listener: Listener) -> Ticket:
        ticket = Ticket(self, order, listener)
        with self._changed:
            self._queue.append(ticket)
            self._changed.notify_all()
        return ticket

    def stream(self, order: Order) -> Iterator[Piece]:
        unread: deque[Piece | Exception] = deque()
        ticket = self.submit(order, lambda e: unread.extend(e if isinstance(e, list) else [e]))
        ticket.paused = lambda: len(unread) >= _LEAD
        try:
            while True:
                self.work_until(lambda: bool(unread))
                if isinstance(piece := unread.popleft(), Exception):
                    raise piece
                yield piece
                if piece.result:
                    return
        finally:
            ticket.cancel()

    def work_until(self, done: Callable[[], bool], serving: bool = False) -> None:
        while not done():
            with self._changed:
                self._changed.notify_all()  # A paused stream may be due again.
                self._changed.wait_for(lambda: done() or self._can_step(serving))
                if done():
                    return
                self._taken = True
            try:
                self._step()
            finally:
                self._let_go()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Takes all steps on one background thread, for callers that only listen."""
        closed = threading.Event()
        thread = threading.Thread(
            target=self.work_until, args=(closed.is_set, True), name="foredraft-engine", daemon=True
        )
        self._server = thread
        thread.start()
        try:
            yield
        finally:
            with self._changed:
                closed.set()
                self._server = None
                self._changed.notify_all()
            thread.join()

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """The models, the slots and the engine, for this thread alone."""
        with self._changed:
            self._claims += 1
            try:
                self._changed.wait_for(lambda: not self._taken)
            finally:
                self._claims -= 1
                self._changed.notify_all()
            self._taken = True
        try:
            yield
        finally:
            self._let_go()

    def wake(self) -> None:
        """After a ticket's `paused` has turned false."""
        with self._changed:
            self._changed.notify_all()

    def tidy(self) -> None:
        """Free what ended requests hold: now, or else when the step under way is over."""
        with self._changed:
            if not self._taken:
                self._taken = True
                self._let_go()

    def _let_go(self) -> None:
        with self._changed:
            try:
                while ended := next((ticket for ticket in self._started if ticket.ended), None):
                    self._retire(ended)
                for ticket in [ticket for ticket in self._queue.copy() if ticket.ended]:
                    self._queue.remove(ticket)
            finally:
                self._taken = False
                self._changed.notify_all()

    def _can_step(self, serving: bool) -> bool:
        free = not self._taken and not self._claims and serving == bool(self._server)
        return free and bool(self._queue or self._due())

    def _due(self) -> list[Ticket]:
        return [ticket for ticket in self._started if not (ticket.ended or ticket.paused())]

    def _step(self) -> None:
        self._admit()
        tickets = self._due()[: self.max_batch]
        for ticket in tickets:
            self._go_on_starting(ticket)
        due = {t.task.job: (t, t.task) for t in tickets if t.task and not t.ended}
        asides = {job: task.aside for job, (_, task) in due.items() if task.aside}

        def failed(job: Job, error: Exception) -> None:
            self._fail(due[job][0], error)

        try:
            if due:
                waiting = min(len(self._queue), self.max_batch - len(tickets))
                self._engine.step(list(due), asides, failed, waiting)
        except BaseException as error:  # Ctrl-C can leave any of them half way through a step.
            self._abandon([ticket for ticket, _ in due.values()], error)
        for ticket, task in due.values():
            if not ticket.ended and (pieces := task.answer.pieces[ticket.sent :]):
                ticket.sent += len(pieces)
                if pieces[-1].result:
                    self._retire(ticket)
                self._tell(ticket, pieces)

    def _admit(self) -> None:
        """In order of arrival, but a request that has to wait holds up none that need not."""
        load = None  # Taken anew after each request that starts.
        for ticket in self._queue.copy():
            load = load or self._load()
            if len(load.running) + len(load.encoding) >= self.max_batch:
                return
            try:
                if ticket.ended or not self._is_due(ticket, load):
                    continue
                if not self._admission.has_memory(load):
                    return
            except Exception as error:
                self._fail(ticket, error)
                continue
            ticket.starting = self._launcher.start(ticket.order, load.running)
            self._started = [*self._started, ticket]
            self._queue.remove(ticket)
            self._go_on_starting(ticket)
            load = None

    def _load(self) -> Load:
        due = self._due()
        return Load([t.task for t in due if t.task], [t.order.prompt for t in due if t.starting])

    def _is_due(self, ticket: Ticket, load: Load) -> bool:
        if ticket.prefill_size is None:
            ticket.prefill_size = self._admission.prefill_size(ticket.order.prompt, load)
        return self._admission.is_due(ticket.order.prompt, ticket.prefill_size, load)

    def _go_on_starting(self, ticket: Ticket) -> None:
        try:
            if ticket.starting and not ticket.ended and (task := advanced(ticket.starting)):
                ticket.starting, ticket.task = None, task
        except BaseException as error:
            self._abandon([ticket], error)

    def _abandon(self, tickets: list[Ticket], error: BaseException) -> None:
        """Fails them, and passes on an interruption."""
        cut = ForedraftError("The pass that this request shared was interrupted. Send it again.")
        for ticket in tickets:
            self._fail(ticket, error if isinstance(error, Exception) else cut)
        if not isinstance(error, Exception):
            raise error

    def _retire(self, ticket: Ticket) -> None:
        task, ticket.task, ticket.starting, ticket.ended = ticket.task, None, None, True
        self._started = [each for each in self._started if each is not ticket]
        if task:
            self._launcher.release(task)

    def _fail(self, ticket: Ticket, error: Exception) -> None:
        if not ticket.ended:
            ticket.ended = True
            self._tell(ticket, error)

    def _tell(self, ticket: Ticket, event: list[Piece] | Exception) -> None:
        try:
            ticket.listener(event)
        except Exception:
            log.exception("A request was dropped, since its listener failed.")
            ticket.ended = True
