"""Every pass extends KV caches by small trees. Prefill and plain decoding are such trees."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from foredraft.control.policy import DraftPolicy
from foredraft.core.batching import PassInput, forward_batch
from foredraft.core.contracts import OVERTAKING, PREFILL_CHUNK, Model, PassOutput
from foredraft.core.errors import whereabouts
from foredraft.core.pausing import NotReadyError, waiting_at_most
from foredraft.drafters.passes import DraftPass, run_batch
from foredraft.engine.group import SequenceGroup

_PREFILL_BESIDE_DECODING = 48  # Tokens a pass, so that running answers keep moving.
_ALL_TOKENS = 1 << 30
# For how long drafting, and then verifying, may wait for grammars. Beside other requests it is the
# time of a pass, or this if that is more.
_PATIENCE_SECONDS, _PATIENCE_ALONE = 0.02, 0.5
_IDLE_SECONDS = 0.002  # Between steps in which every request waits.

Failed = Callable[[SequenceGroup, Exception], None]
OverlappedWork = Callable[[Event], None]  # For another thread. It stops soon after the event.
Input = TypeVar("Input")
Output = TypeVar("Output")

log = logging.getLogger("foredraft")


def _reraise(group: SequenceGroup, error: Exception) -> None:
    raise error


class Engine:
    def __init__(self, model: Model, policy: DraftPolicy) -> None:
        self.model = model
        self.policy = policy
        self.pass_seconds = 0.0
        self._last_pass = 0.0  # In seconds.
        # Those that have had their pass, and wait for a grammar to verify it.
        self._unverified: WeakKeyDictionary[SequenceGroup, PassOutput] = WeakKeyDictionary()

    def step(
        self,
        groups: Sequence[SequenceGroup],
        overlapped: Mapping[SequenceGroup, OverlappedWork] = {},
        failed: Failed = _reraise,
        waiting: int = 0,
    ) -> None:
        """Draft, run the target once, and verify. `waiting` more requests are soon to join."""
        clock = self.policy.clock
        started = clock()
        late = {group: self._unverified.pop(group) for group in groups if group in self._unverified}
        ready = [group for group in groups if group not in late]
        due = _schedule_tokens(ready)
        decoding = [group for group in due if group.decoding]
        sequences = sum(due[group] if group.decoding else 1 for group in ready)
        if decoding:
            self.policy.begin_step(sum(due.values()), sequences + waiting, len(decoding))
        alone = len(groups) + waiting == 1
        patience = _PATIENCE_ALONE if alone else max(self._last_pass, _PATIENCE_SECONDS)
        with waiting_at_most(patience):
            inputs = self._draft(due, failed)

        drafted = clock()
        with _meanwhile({g: work for g, work in overlapped.items() if g in inputs}, failed):
            outputs = _together(partial(forward_batch, self.model), inputs, failed)
        self._last_pass = clock() - drafted
        self.pass_seconds += self._last_pass
        with waiting_at_most(patience):
            written = self._verify(outputs | late, failed)

        finished = clock()
        if len(outputs) == len(due) > 0 and not any(group in self._unverified for group in due):
            tokens = sum(each.tokens for each in inputs.values())
            self.policy.cost.record(tokens, finished - drafted)
            if len(decoding) == len(due):
                draft_tokens = tokens - sum(due.values())
                self.policy.record_step(sequences, draft_tokens, written, finished - started)
        elif not (due or written):
            time.sleep(_IDLE_SECONDS)

    def _draft(
        self, due: Mapping[SequenceGroup, int], failed: Failed
    ) -> dict[SequenceGroup, PassInput]:
        """All draft side by side. Each round runs one pass of each draft model that is wanted."""
        drafting = {group: group.draft(due[group], self.policy.budget) for group in due}
        inputs: dict[SequenceGroup, PassInput] = {}
        replies: dict[SequenceGroup, Any] = dict.fromkeys(due)  # None starts a generator.
        while replies:
            self.policy.drafting = sum(group.decoding for group in replies)
            batches: dict[Hashable, dict[SequenceGroup, DraftPass]] = defaultdict(dict)
            for group, reply in replies.items():
                with _guarding(group, failed), suppress(NotReadyError):
                    try:
                        wanted = drafting[group].send(reply)
                        batches[wanted.batch_key][group] = wanted
                    except StopIteration as end:
                        inputs[group] = end.value
            replies = {}
            for batch in batches.values():
                replies |= _together(partial(run_batch, clock=self.policy.clock), batch, failed)
        return {group: inputs[group] for group in due if group in inputs}

    def _verify(self, outputs: Mapping[SequenceGroup, PassOutput], failed: Failed) -> int:
        written = 0
        for group, output in outputs.items():
            with _guarding(group, failed):
                try:
                    written += group.verify(output, self.policy.clock)
                except NotReadyError:
                    self._unverified[group] = output
        return written


def _together(
    run: Callable[[list[Input]], list[Output]],
    inputs: Mapping[SequenceGroup, Input],
    failed: Failed,
) -> dict[SequenceGroup, Output]:
    """One pass for all. If that fails, each goes alone, which shows whose fault it is."""
    if len(inputs) > 1:
        try:
            return dict(zip(inputs, run(list(inputs.values())), strict=True))
        except InterruptedError:  # Another thread wants the machine, so none is at fault.
            raise
        except Exception as error:
            log.warning(
                "A pass for %d requests is repeated for each alone, since it failed with %s",
                len(inputs),
                whereabouts(error),
            )
    outputs: dict[SequenceGroup, Output] = {}
    for group, own in inputs.items():
        with _guarding(group, failed):
            [outputs[group]] = run([own])
    return outputs


def _schedule_tokens(groups: Sequence[SequenceGroup]) -> dict[SequenceGroup, int]:
    """Prompts queue for the prefill budget. Far shorter ones than the oldest may take half."""
    budget = _PREFILL_BESIDE_DECODING if any(g.decoding for g in groups) else PREFILL_CHUNK
    due = {group: group.due(0) for group in groups if group.decoding}
    if left := {group: group.due(_ALL_TOKENS) for group in groups if not group.decoding}:
        oldest = next(iter(left.values()))
        shorter = [group for group in left if OVERTAKING * left[group] <= oldest]
        half = budget // 2
        for group in sorted(shorter, key=left.__getitem__):
            due[group] = group.due(half)
            half, budget = half - due[group], budget - due[group]
        for group in left:
            budget += due.get(group, 0)
            due[group] = group.due(budget)
            budget -= due[group]
    return {group: due[group] for group in groups if due[group]}


@contextmanager
def _guarding(group: SequenceGroup, failed: Failed) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failed(group, error)


@contextmanager
def _meanwhile(
    overlapped: Mapping[SequenceGroup, OverlappedWork], failed: Failed
) -> Iterator[None]:
    """The thread never outlives the pass, so an error or a cancellation leaves nothing to stop."""
    if not overlapped:
        yield
        return
    done = Event()
    with ThreadPoolExecutor(1, "foredraft-overlap") as thread:
        try:
            futures = {group: thread.submit(work, done) for group, work in overlapped.items()}
            yield
        finally:
            done.set()
    for group, future in futures.items():
        with _guarding(group, failed):
            future.result()
