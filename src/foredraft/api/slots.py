"""A request's caches, and those that are kept for prompts that start alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from foredraft.core.contracts import Cache, Copyable, Model, Source, opening, rewind, shared_prefix
from foredraft.core.pausing import Sliced
from foredraft.drafters import FREE_DRAFTERS
from foredraft.drafters.source import FreeSource

_DEFAULT_BYTES = 512_000_000
_MOST_SLOTS = 64  # Each is compared with every new prompt.


@dataclass(eq=False)
class Slot:
    cache: Cache
    source: Source | None = None  # That the caches were opened on.
    draft_caches: dict[str, Cache] = field(default_factory=dict)
    text: list[int] = field(default_factory=list)  # Its request's, which grows.
    prompt_length: int = 0
    free: dict[str, FreeSource] = field(default_factory=dict)

    @property
    def bytes(self) -> int:
        # A draft with another tokenizer keeps its state in a cache within.
        caches = [getattr(c, "inner", c) for c in (self.cache, *self.draft_caches.values())]
        return sum(cache.bytes for cache in caches if isinstance(cache, Copyable))

    def reads(self, source: Source | None) -> bool:
        return same_source(self.source, source)

    def begin(self, text: list[int]) -> None:
        """Drafters keep what they learnt only for a prompt that holds all they learnt it from."""
        follows = len(text) > self.prompt_length and text[: len(self.text) - 1] == self.text[:-1]
        kept = {name: source for name, source in self.free.items() if follows and source.lasting}
        self.free = {name: kept.get(name) or make() for name, make in FREE_DRAFTERS.items()}
        self.text, self.prompt_length = text, len(text)

    def copy(self, length: int) -> "Slot":
        assert isinstance(self.cache, Copyable)
        drafts: dict[str, Cache] = {
            name: cache.prefix(min(length, cache.length))
            for name, cache in self.draft_caches.items()
            if isinstance(cache, Copyable)
        }
        return Slot(self.cache.prefix(length), self.source, drafts)


class Slots:
    def __init__(self, model: Model, budget: int | None = None) -> None:
        """Without a budget, the latest text is kept however large it is. 0 reuses nothing."""
        self.idle: list[Slot] = []  # The least recently used first.
        self.reusing = budget != 0
        self._model, self._budget = model, budget

    def reusable(self, text: list[int], source: Source | None, busy: Sequence[Slot]) -> int:
        """How much of a text some slot holds or soon will. -1 if none has read its source."""
        slots = [*self.idle, *(busy if self.reusing else ())]
        return max((shared_prefix(s.text, text) for s in slots if s.reads(source)), default=-1)

    def take(
        self, text: list[int], source: Source | None, busy: Sequence[Slot] = ()
    ) -> Sliced[Slot]:
        """A slot that holds as much as can be had of the text, short of its last token."""
        lenders = [slot for slot in busy if self.reusing and isinstance(slot.cache, Copyable)]
        shared = {
            slot: shared_prefix(slot.cache.tokens, text)
            for slot in (*reversed(self.idle), *lenders)
            if slot.reads(source)
        }
        slot = max(shared, key=shared.__getitem__, default=None)
        if slot in self.idle and self._used_up(slot, shared[slot]):
            self.idle.remove(slot)
        elif slot and shared[slot]:
            slot = slot.copy(shared[slot])
        else:
            # Their memory can serve the new one.
            self.idle = [
                each for each in self.idle if not self._outsized(each) and not _heard(each)
            ]
            del shared, slot, lenders, busy
            slot = Slot((yield from opening(self._model, source)), source)
        slot.begin(text)
        rewind(slot.cache, text)
        return slot

    def give_back(self, slot: Slot) -> None:
        # Audio is asked about again only by its own request, and at once.
        self.idle = [each for each in self.idle if not _heard(each)]
        if self.reusing or _heard(slot):
            self.idle.append(slot)
        spared = int(self._budget is None or _heard(slot))
        while len(self.idle) > spared and not self._within_budget():
            del self.idle[0]

    def _within_budget(self) -> bool:
        measured = all(isinstance(slot.cache, Copyable) for slot in self.idle)
        size = sum(slot.bytes for slot in self.idle)
        return measured and size <= self._limit and len(self.idle) <= _MOST_SLOTS

    @property
    def _limit(self) -> int:
        return _DEFAULT_BYTES if self._budget is None else self._budget

    def _outsized(self, slot: Slot) -> bool:
        return not isinstance(slot.cache, Copyable) or slot.bytes > self._limit

    def _used_up(self, slot: Slot, shared: int) -> bool:
        """Whether to take the slot itself. A copy leaves its text for a later turn."""
        return shared >= slot.prompt_length or _heard(slot) or self._outsized(slot)


def same_source(one: Source | None, other: Source | None) -> bool:
    return one.tokens == other.tokens if one and other and one.tokens else one is other


def _heard(slot: Slot) -> bool:
    return slot.source is not None and slot.source.samples is not None
