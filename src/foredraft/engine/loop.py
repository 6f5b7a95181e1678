"""Every pass extends cached prefixes by small trees. Prefill and plain decoding are such trees."""

from collections.abc import Sequence
from functools import partial

from foredraft.control.controller import Controller
from foredraft.core.contracts import PREFILL_ROWS, Job, Model, Segment


class Engine:
    def __init__(self, model: Model, controller: Controller) -> None:
        self.model = model
        self.controller = controller

    def step(self, jobs: Sequence[Job]) -> None:
        """Advance unfinished jobs with one pass of the target."""
        clock = self.controller.clock
        started = clock()
        due = _share_rows(jobs)
        rows = sum(due.values())
        needed = sum(count if job.decoding else 1 for job, count in due.items())
        decoding = all(job.decoding for job in due)
        segments: dict[Job, Sequence[Segment]] = {}
        for job in due:
            segments[job] = job.extend(due[job], partial(self.controller.plan, rows, needed))
            rows += sum(len(segment.tokens) for segment in segments[job]) - due[job]

        drafted = clock()
        logits = self.model.forward([segment for own in segments.values() for segment in own])
        row = tokens = 0
        for job, own in segments.items():
            outputs = sum(segment.outputs for segment in own)
            tokens += job.settle(logits[row : row + outputs], clock)
            row += outputs

        finished = clock()
        self.controller.cost.record(rows, finished - drafted)
        if decoding:
            self.controller.record_step(tokens, finished - started)


def _share_rows(jobs: Sequence[Job]) -> dict[Job, int]:
    """Prompts queue for the prefill rows."""
    due, spare = {}, PREFILL_ROWS
    for job in jobs:
        if rows := job.due(spare):
            due[job] = rows
            spare -= 0 if job.decoding else rows
    return due
