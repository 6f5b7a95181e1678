"""All that the scheduler knows of a request, before and after it starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from foredraft.core.contracts import EncoderInput
from foredraft.core.pausing import Sliced
from foredraft.engine.answer import Answer
from foredraft.engine.group import SequenceGroup
from foredraft.engine.loop import OverlappedWork
from foredraft.engine.prefix_cache import CacheEntry


@dataclass(frozen=True, eq=False)
class RunningRequest:
    group: SequenceGroup
    answer: Answer
    entry: CacheEntry
    release: Callable[[], None]  # Frees what it holds, when it ends for any reason.
    overlapped: OverlappedWork | None = None


@dataclass(frozen=True)
class Submission:
    tokens: list[int]  # The prompt.
    source: EncoderInput | None
    # Given the running requests' caches, whose prefixes it may copy.
    start: Callable[[Sequence[CacheEntry]], Sliced[RunningRequest]]
