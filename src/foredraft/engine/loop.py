"""Every pass extends cached prefixes by small trees. Prefill and plain decoding are such trees."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event
from weakref import WeakKeyDictionary

from foredraft.control.policy import DraftPolicy
from foredraft.core.contracts import OVERTAKING, PREFILL_CHUNK, Model, Segment, SequenceGroup
from foredraft.core.draft import Logits
from foredraft.core.errors import whereabouts
from foredraft.core.pausing import NotReadyError, waiting_at_most

_PREFILL_BESIDE_STREAMS = 48  # Rows a pass, so that running texts keep moving.
_ALL_ROWS = 1 << 30
# For how long drafting, and then verifying, may wait for grammars. Beside other jobs it is the time
# of a pass, or this if that is more.
_PATIENCE_SECONDS, _PATIENCE_ALONE = 0.02, 0.5
_IDLE_SECONDS = 0.002  # Between steps in which every job waits.

Failed = Callable[[SequenceGroup, Exception], None]
OverlappedWork = Callable[
    [Event], None
]  # Work for another thread, which stops soon after the event.


log = logging.getLogger("foredraft")


def _reraise(job: SequenceGroup, error: Exception) -> None:
    raise error


class Engine:
    def __init__(self, model: Model, policy: DraftPolicy) -> None:
        self.model = model
        self.policy = policy
        self.pass_seconds = 0.0
        self._last_pass = 0.0  # In seconds.
        # Jobs that have had their pass, and wait for a grammar to verify it.
        self._unsettled: WeakKeyDictionary[SequenceGroup, Logits] = WeakKeyDictionary()

    def step(
        self,
        jobs: Sequence[SequenceGroup],
        asides: Mapping[SequenceGroup, OverlappedWork] = {},
        failed: Failed = _reraise,
        waiting: int = 0,
    ) -> None:
        """Advance unfinished jobs with one pass of the target, during which their asides run.

        `waiting` more are soon to join, which makes time dearer.
        """
        clock = self.policy.clock
        started = clock()
        unsettled = {job: self._unsettled.pop(job) for job in jobs if job in self._unsettled}
        ready = [job for job in jobs if job not in unsettled]
        due = _share_rows(ready)
        needed = waiting + sum(due[job] if job.decoding else 1 for job in ready)
        decoding, alone = all(job.decoding for job in due), len(jobs) + waiting == 1
        patience = _PATIENCE_ALONE if alone else max(self._last_pass, _PATIENCE_SECONDS)
        with waiting_at_most(patience):
            segments = self._extend(due, needed, alone, failed)

        drafted = clock()
        with _meanwhile({job: asides[job] for job in segments if job in asides}, failed):
            logits = self._forward(segments, failed)
        self._last_pass = clock() - drafted
        self.pass_seconds += self._last_pass
        tokens = 0
        with waiting_at_most(patience):
            for job, own in (logits | unsettled).items():
                with _guarding(job, failed):
                    try:
                        tokens += job.settle(own, clock)
                    except NotReadyError:
                        self._unsettled[job] = own

        finished = clock()
        if len(logits) == len(due) > 0 and not any(job in self._unsettled for job in due):
            rows = sum(len(segment.tokens) for own in segments.values() for segment in own)
            self.policy.cost.record(rows, finished - drafted)
            if decoding:
                self.policy.record_step(tokens, finished - started)
        elif not (due or tokens):
            time.sleep(_IDLE_SECONDS)

    def _extend(
        self, due: Mapping[SequenceGroup, int], needed: int, alone: bool, failed: Failed
    ) -> dict[SequenceGroup, Sequence[Segment]]:
        rows, rivals = sum(due.values()), sum(job.decoding for job in due)
        segments: dict[SequenceGroup, Sequence[Segment]] = {}
        for job in due:
            with _guarding(job, failed), suppress(NotReadyError):
                plan = partial(self.policy.plan, rows, needed, rivals=rivals, alone=alone)
                segments[job] = job.extend(due[job], plan)
            rows += sum(len(segment.tokens) for segment in segments.get(job, ())) - due[job]
            rivals -= job.decoding
        return segments

    def _forward(
        self, segments: Mapping[SequenceGroup, Sequence[Segment]], failed: Failed
    ) -> dict[SequenceGroup, Logits]:
        logits: dict[SequenceGroup, Logits] = {}
        if len(segments) > 1:
            try:
                joined = self.model.forward([each for own in segments.values() for each in own])
                for job, own in segments.items():
                    outputs = sum(segment.outputs for segment in own)
                    logits[job], joined = joined[:outputs], joined[outputs:]
                return logits
            except Exception as error:  # Each then goes alone, which shows whose fault it is.
                log.warning(
                    "A pass for %d requests is repeated for each alone, since it failed with %s",
                    len(segments),
                    whereabouts(error),
                )
        for job, own in segments.items():
            with _guarding(job, failed):
                logits[job] = self.model.forward(own)
        return logits


def _share_rows(jobs: Sequence[SequenceGroup]) -> dict[SequenceGroup, int]:
    """Prompts queue for the prefill rows. Far shorter ones than the oldest go ahead, with half."""
    spare = _PREFILL_BESIDE_STREAMS if any(job.decoding for job in jobs) else PREFILL_CHUNK
    due = {job: job.due(0) for job in jobs if job.decoding}
    if left := {job: job.due(_ALL_ROWS) for job in jobs if not job.decoding}:
        oldest = next(iter(left.values()))
        shorter = [job for job in left if OVERTAKING * left[job] <= oldest]
        half = spare // 2
        for job in sorted(shorter, key=left.__getitem__):
            due[job] = job.due(half)
            half, spare = half - due[job], spare - due[job]
        for job in left:
            spare += due.get(job, 0)
            due[job] = job.due(spare)
            spare -= due[job]
    return {job: due[job] for job in jobs if due[job]}


@contextmanager
def _guarding(job: SequenceGroup, failed: Failed) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failed(job, error)


@contextmanager
def _meanwhile(asides: Mapping[SequenceGroup, OverlappedWork], failed: Failed) -> Iterator[None]:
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
