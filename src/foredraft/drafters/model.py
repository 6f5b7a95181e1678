"""Guesses from a draft model, or from a cheaper copy of the target."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from threading import Event

from foredraft.control.calibration import Candidates
from foredraft.control.policy import DraftModelStats
from foredraft.core.contracts import (
    PREFILL_CHUNK,
    TOKEN_GROUP,
    Cache,
    EncoderInput,
    Model,
    Segment,
    chain,
    opening,
    rewind,
)
from foredraft.core.draft import Distribution, Logits
from foredraft.core.pausing import Sliced, advanced
from foredraft.core.scores import altered, top_k
from foredraft.drafters.context import DraftContext, ModelFreeDrafter, Node

_WIDTH = 6
_AHEAD = 24  # How far past the root it works while the target verifies.
_SHORT_BACKLOG = 16  # This many unseen tokens ride along with the guesses.
# The skill to expect, and how firmly, of the target's own weights and of another model.
_OWN, _STRANGE = (0.85, 5.0), (0.7, 1.5)
_AUDITION_ROWS, _AUDITION_GUESSES = 24, 12
# Tokenizers number their tokens roughly by frequency. A draft scores this many, and the neighbours
# of tokens that the text holds or that the target has favoured (FR-Spec, Zhao et al. 2025).
_FREQUENT_TOKENS = 24576
_TIMESTAMP_TOKENS = 1616  # They end a speech model's vocabulary.


@dataclass(frozen=True)
class DrafterSet:
    """The sources that draft for one model."""

    free: Sequence[ModelFreeDrafter] = ()
    models: Sequence["DraftModel"] = ()

    def members(self) -> "DrafterSet":
        """These and all the sources below them."""
        below = [model.subdraft.members() for model in self.models]
        free = {source.name: source for drafters in (self, *below) for source in drafters.free}
        models = dict.fromkeys(model for drafters in (self, *below) for model in drafters.models)
        return DrafterSet(list(free.values()), list(models))


@dataclass(eq=False)
class DraftModel:
    name: str
    model: Model
    cache: Cache | None  # None until its encoder has run, which waits until that should pay.
    record: DraftModelStats
    context: DraftContext
    clock: Callable[[], float]
    vocabulary: int  # The target's. Embedding tables may be padded to different sizes.
    borrowed: bool = False  # The cache is the target's: read it, and keep nothing in it.
    subdraft: DrafterSet = field(default_factory=DrafterSet)
    trimmed: bool = True  # Whether it may score only the likely tokens.

    def __post_init__(self) -> None:
        # A larger model knows better, and leads when both have spoken.
        self.trust = 1.3 + self.model.weight_bytes / 1e12
        self.skill = self.record.skill(self.context.regime, *(_OWN if self.borrowed else _STRANGE))
        self.savings = 0.0  # Seconds put by for catching up with the text.
        self._slots: dict[Node, int] = {}  # Pending in the cache, in this step.
        self._logits: dict[Node, Logits] = {}
        self.prefilling = False  # A long prefill is due, and takes a slice of each step.
        self._encoding: Sliced[Cache] | None = None  # Its encoder's work, while that is under way,
        self._encoding_seconds = 0.0  # and the time that it has taken so far.
        self._worked_ahead = False
        self._carried: list[tuple[list[int], Logits]] = []  # Pending from the last step.
        self._groups = set(range(_FREQUENT_TOKENS // TOKEN_GROUP))
        self._shortlist: list[int] = []
        self._note(self.context.text)
        if (source := self.context.source) and source.samples is not None:
            self._note(range(max(self.vocabulary - _TIMESTAMP_TOKENS, 0), self.vocabulary))
        elif source:
            self._note(source.tokens)
        if self.cache and not self.borrowed:
            rewind(self.cache, self._readable(self.context.text))

    def can_score(self, node: Node) -> bool:
        fits = len(self.context.text) + node.depth <= self.model.context
        return fits and node not in self._slots and not self.context.ends_at(node)

    def lag(self) -> int:
        """Rows that the next pass needs before the root."""
        cached = self.cache.length if self.cache else 0
        return 0 if self._slots else len(self.context.text) - 1 - cached

    @property
    def far_behind(self) -> bool:
        """Whether catching up within one step would hold up the other requests."""
        unread = len(source.tokens) if (source := self.context.source) and not self.cache else 0
        return max(self.lag(), unread) > PREFILL_CHUNK

    def schedule_prefill(self) -> None:
        self.prefilling = self.far_behind and len(self.context.text) <= self.model.context

    def advance_prefill(self) -> bool:
        """Does one slice of a scheduled prefill. True if none is left."""
        self.prefilling = self.prefilling and not self._catch_up_slice()
        return not self.prefilling

    def catch_up_seconds(self) -> float:
        reading = self.record.seconds(lag) if (lag := self.lag()) > _SHORT_BACKLOG else 0.0
        return reading + self._opening_seconds()

    def pass_seconds(self, nodes: int) -> float:
        return self.record.seconds(nodes + (lag if (lag := self.lag()) <= _SHORT_BACKLOG else 0))

    def audition_seconds(self) -> float:
        return self.record.seconds(_AUDITION_ROWS) + self._opening_seconds()

    def audition(self) -> None:
        """Test a model that has fallen behind on the end of the text, without catching up."""
        if (source := self.context.source) and len(source.tokens) > PREFILL_CHUNK:
            return  # Its encoder would hold up the other requests.
        *tokens, last = self.context.text[-1 - min(_AUDITION_ROWS, self.model.context) :]
        count = min(_AUDITION_GUESSES, len(tokens))
        while (cache := self._open_slice()) is None:
            pass
        best, _ = top_k(self.run(chain(cache, tokens, count)), 1)
        hits = sum(b == [token] for b, token in zip(best, [*tokens, last][-count:], strict=True))
        if hits > self.skill.value * count:  # With so little context, a miss proves nothing.
            for _ in range(count):
                self.skill.add(hits / count, 1)

    def score(self, nodes: Sequence[Node]) -> None:
        """Make offers at these nodes, and at their ancestors, in one pass."""
        cache = self._catch_up()
        lag = self.lag()
        tokens = self.context.text[-1 - lag : -1]
        first = cache.pending
        parents = [first + i - 1 if i else -1 for i in range(lag)]
        fresh = self._unscored(nodes)
        for node in fresh:
            parents.append(
                self._slots[node.parent] if node.parent else first + lag - 1 if lag else -1
            )
            self._slots[node] = first + len(tokens)
            tokens.append(node.token)
        self._offer(fresh, self.run(Segment(cache, tokens, parents, len(fresh))))

    def _catch_up(self) -> Cache:
        """Read the text, but for a short backlog."""
        while not self._catch_up_slice():
            pass
        assert self.cache is not None
        return self.cache

    def _catch_up_slice(self) -> bool:
        if self.cache is None:
            self.cache = self._open_slice()
        elif (lag := self.lag()) > _SHORT_BACKLOG:
            tokens = self.context.text[self.cache.length :][: min(lag, PREFILL_CHUNK)]
            self.run(chain(self.cache, tokens, 0))
            self.cache.commit(range(len(tokens)))
        return self.cache is not None and self.lag() <= _SHORT_BACKLOG

    def read_all(self) -> Cache:
        """A cache that holds the whole text."""
        cache = self._catch_up()
        self.run(segment := chain(cache, self.context.text[cache.length :], 0))
        cache.commit(range(len(segment.tokens)))
        return cache

    def run(self, segment: Segment) -> Logits:
        started, tokens = self.clock(), self._readable(list(segment.tokens))
        logits = self.model.forward([replace(segment, tokens=tokens)], self._shortlist)
        self.record.cost.record(len(tokens), self.clock() - started)
        return logits[:, : self.vocabulary]

    def work_ahead(self, node: Node, done: Event) -> None:
        """Go on from a node as if it will be accepted, while the target verifies (PEARL)."""
        self._worked_ahead = True
        while not done.is_set() and node.depth < _AHEAD:
            if self.can_score(node):
                self.score([node])
            if self.name not in node.offers or (best := node.offers[self.name].best) is None:
                return
            node = node.child(best)

    def resume(self, root: Node) -> None:
        """Start a step with what it worked out ahead."""
        for slot, (branch, logits) in enumerate(self._carried):
            node = reduce(Node.child, branch, root)
            self._slots[node] = slot
            self._offer([node], logits[None])
        self._carried = []

    def logits(self, node: Node) -> Logits:
        return self._logits[node]

    def distribution(self, node: Node) -> Distribution:
        """What a guess after a scored node is to be sampled from."""
        return self.context.sampler.distribution(self._logits[node], node.branch())

    def settle(self, path: Sequence[Node], next_token: int, favoured: Iterable[int]) -> None:
        """End the step, keeping what is cached of the accepted path, which starts at the root."""
        if self.cache and self._slots and not self.borrowed:
            kept = [self._slots[node] for node in path if node in self._slots]
            root = path[-1].children.get(next_token) if self._worked_ahead else None
            ahead: dict[Node, int] = {}
            for node, slot in self._slots.items() if root else ():
                # In a chain, a carried guess would stand in the way of any other.
                if node is root or (node.parent in ahead and self.model.shape == "tree"):
                    ahead[node] = slot
            self.cache.commit([*range(kept[0]), *kept], list(ahead.values()))
            self._carried = [(node.branch()[len(path) :], self._logits[node]) for node in ahead]
        self._slots, self._logits, self._worked_ahead = {}, {}, False
        self._note(favoured)

    def _opening_seconds(self) -> float:
        source = self.context.source
        return self.record.opening_seconds(source.size) if source and not self.cache else 0.0

    def _open_slice(self) -> Cache | None:
        """A new cache, once the last slice of its encoder has run."""
        if (source := self.context.source) is None:
            return self.model.open()
        if self._encoding is None:
            if max(source.tokens, default=0) >= self.model.vocabulary:
                source = EncoderInput(self._readable(list(source.tokens)))
            self._encoding, self._encoding_seconds = opening(self.model, source), 0.0
        started = self.clock()
        cache = advanced(self._encoding)
        self._encoding_seconds += self.clock() - started
        if cache is not None:
            self.record.opening.add(self._encoding_seconds, source.size)
            self._encoding = None
        return cache

    def _unscored(self, nodes: Iterable[Node]) -> list[Node]:
        """With their unscored ancestors, parents first."""
        found: set[Node] = set()
        fresh = []
        for node in nodes:
            ancestor: Node | None = node
            while ancestor and ancestor not in self._slots and ancestor not in found:
                found.add(ancestor)
                fresh.append(ancestor)
                ancestor = ancestor.parent
        return sorted(fresh, key=lambda node: node.depth)

    def _offer(self, nodes: list[Node], logits: Logits) -> None:
        sampler = self.context.sampler
        self._logits.update(zip(nodes, logits, strict=True))
        if self.context.noisy or sampler.steers:
            imitate = sampler.tilted if self.context.coupled else sampler.filtered
            logits = altered(logits, [imitate(self._logits[node], node.branch()) for node in nodes])
        heed = min(0.02 + 2.5 * self.skill.value, 1)  # A model that is seldom right cannot be sure.
        for node, best, weights in zip(nodes, *top_k(logits, _WIDTH), strict=True):
            guesses = {t: weight * heed for t, weight in zip(best, weights, strict=True) if weight}
            node.hear(Candidates.of(self.name, self.trust, guesses))

    def _readable(self, tokens: list[int]) -> list[int]:
        return [token if token < self.model.vocabulary else 0 for token in tokens]

    def _note(self, tokens: Iterable[int]) -> None:
        groups = {token // TOKEN_GROUP for token in tokens}
        trims = self.trimmed and self.model.vocabulary > _FREQUENT_TOKENS
        if trims and not (self._shortlist and groups <= self._groups):
            self._groups |= groups
            self._shortlist = sorted(
                g for g in self._groups if g * TOKEN_GROUP < self.model.vocabulary
            )
