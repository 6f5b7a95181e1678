"""Every pass extends cached prefixes by small trees. Prefill and plain decoding are such trees."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event

from foredraft.control.controller import Controller
from foredraft.core.contracts import PREFILL_ROWS, Job, Model, Segment
from foredraft.core.draft import Logits

_PREFILL_BESIDE_STREAMS = 48  # Rows a pass, so that running texts keep moving.

Failed = Callable[[Job, Exception], None]
Aside = Callable[[Event], None]  # Work for another thread, which stops soon after the event.


def _reraise(job: Job, error: Exception) -> None:
    raise error


class Engine:
    def __init__(self, model: Model, controller: Controller) -> None:
        self.model = model
        self.controller = controller
        self.pass_seconds = 0.0

    def step(
        self,
        jobs: Sequence[Job],
        asides: Mapping[Job, Aside] = {},
        failed: Failed = _reraise,
        waiting: int = 0,
    ) -> None:
        """Advance unfinished jobs with one pass of the target, during which their asides run.

        `waiting` more are soon to join, which makes time dearer.
        """
        clock = self.controller.clock
        started = clock()
        due = _share_rows(jobs)
        rows = sum(due.values())
        needed = waiting + sum(due[job] if job.decoding else 1 for job in jobs)
        rivals = sum(job.decoding for job in due)
        decoding, alone = rivals == len(due), len(jobs) + waiting == 1
        segments: dict[Job, Sequence[Segment]] = {}
        for job in due:
            with _guarding(job, failed):
                plan = partial(self.controller.plan, rows, needed, rivals=rivals, alone=alone)
                segments[job] = job.extend(due[job], plan)
                rows += sum(len(segment.tokens) for segment in segments[job]) - due[job]
            rivals -= job.decoding

        drafted = clock()
        with _meanwhile({job: asides[job] for job in segments if job in asides}, failed):
            logits = self._forward(segments, failed)
        self.pass_seconds += clock() - drafted
        tokens = 0
        for job, own in logits.items():
            with _guarding(job, failed):
                tokens += job.settle(own, clock)

        finished = clock()
        if len(logits) == len(due) > 0:
            self.controller.cost.record(rows, finished - drafted)
            if decoding:
                self.controller.record_step(tokens, finished - started)

    def _forward(
        self, segments: Mapping[Job, Sequence[Segment]], failed: Failed
    ) -> dict[Job, Logits]:
        logits: dict[Job, Logits] = {}
        if len(segments) > 1:
            with suppress(Exception):  # Each then goes alone, which shows whose fault it is.
                joined = self.model.forward([each for own in segments.values() for each in own])
                for job, own in segments.items():
                    outputs = sum(segment.outputs for segment in own)
                    logits[job], joined = joined[:outputs], joined[outputs:]
                return logits
        for job, own in segments.items():
            with _guarding(job, failed):
                logits[job] = self.model.forward(own)
        return logits


def _share_rows(jobs: Sequence[Job]) -> dict[Job, int]:
    """Prompts queue for the prefill rows."""
    due, spare = {}, _PREFILL_BESIDE_STREAMS if any(job.decoding for job in jobs) else PREFILL_ROWS
    for job in jobs:
        if rows := job.due(spare):
            due[job] = rows
            spare -= 0 if job.decoding else rows
    return due


@contextmanager
def _guarding(job: Job, failed: Failed) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failed(job, error)


@contextmanager
def _meanwhile(asides: Mapping[Job, Aside], failed: Failed) -> Iterator[None]:
    """The thread never outlives the pass, so an error or a cancellation leaves nothing to stop."""
    if not asides:
        yield
        return
    done = Event()
    with ThreadPoolExecutor(1, "foredraft-overlap") as thread:
        try:
            futures = {job: thread.submit(aside, done) for job, aside in asides.items()}
            yield
        finally:
            done.set()
    for job, future in futures.items():
        with _guarding(job, failed):
            future.result()
