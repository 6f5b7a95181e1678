"""Which of the waiting requests may start beside those that are running."""

from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.api.launcher import Task
from foredraft.api.prompts import Encoded
from foredraft.api.slots import Slots, same_source
from foredraft.core.contracts import OVERTAKING, PREFILL_ROWS, Model, OnDevice
from foredraft.core.machine import free_memory

_WORTH_WAITING = 16  # Tokens that a prompt shares with one that is still in prefill.


@dataclass(frozen=True)
class Load:
    running: Sequence[Task]
    encoding: Sequence[Encoded]  # The prompts whose encoder is at work.


class Admission:
    def __init__(self, model: Model, slots: Slots) -> None:
        self._model, self._slots = model, slots

    def prefill_size(self, prompt: Encoded, load: Load) -> int:
        """The tokens that the model would have to compute before the first of the answer."""
        busy = [task.slot for task in load.running]
        cached = self._slots.reusable(prompt.tokens, prompt.source, busy)
        if prompt.source and cached < 0:
            return len(prompt.tokens) + prompt.source.size
        return len(prompt.tokens) - max(cached, 0)

    def is_due(self, prompt: Encoded, size: int, load: Load) -> bool:
        """Prompts queue for the prefill, but overtake those with far more left to compute."""
        prefilling = [task.slot for task in load.running if not task.job.decoding]
        left = [slot.prompt_length - slot.cache.length for slot in prefilling]
        left += [each.source.size for each in load.encoding if each.source]
        if sum(other for other in left if other < OVERTAKING * size) >= PREFILL_ROWS:
            return False
        if not self._slots.reusing:
            return True
        for slot in prefilling:
            end = slot.cache.length + _WORTH_WAITING
            shares = end <= slot.prompt_length and slot.text[:end] == prompt.tokens[:end]
            if shares and slot.reads(prompt.source):
                return False
        return not any(same_source(each.source, prompt.source) for each in load.encoding)

    def has_memory(self, load: Load) -> bool:
        """The running requests' KV caches may yet double."""
        if not load.running:
            return True
        free = self._model.free_bytes() if isinstance(self._model, OnDevice) else None
        held = sum(task.slot.bytes for task in load.running)
        return held < (free_memory() if free is None else free)
