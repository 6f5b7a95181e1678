"""Guesses the next steps of a beam search by running one on the drafters' scores.

A step stands if all of the target's own beams are among its guesses (Leviathan et al. 2023, A.4).
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from foredraft.control.calibration import Candidates
from foredraft.control.policy import DraftPolicy, Ratio
from foredraft.core.draft import Budget, Logits
from foredraft.core.scores import top_k
from foredraft.drafters.branches import SharedBranches
from foredraft.drafters.context import DraftContext, Node
from foredraft.drafters.model import DrafterSet, DraftModel

Beams = Mapping[Node, float]  # Each one's last node, and the sum of its log-probabilities.
Opinion = dict[int, float]  # Next tokens and their probabilities.

_MOST_ROWS = 512
_TRIES, _ROUND = 3, 20  # Free drafters that do not pay are asked in only a few steps of a round.
_HORIZON = 24  # Steps over which a draft model has to earn back its reading of the prompt.


@dataclass(frozen=True)
class Level:
    """A guess at one step."""

    drafter: str
    parents: Beams
    beams: Beams
    standing: Ratio


class BeamDrafter:
    def __init__(
        self, drafters: DrafterSet, context: DraftContext, policy: DraftPolicy, gamma: int | None
    ) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._context, self._policy, self._gamma = context, policy, gamma
        self._free = drafters.free
        self._model = next((each for each in drafters.models if each.model.shape == "tree"), None)
        self._odds = policy.odds("beams")
        self._branches: SharedBranches | None = None  # The draft model's,
        self._opinions: dict[Node, Opinion] = {}  # and what it made of them.
        self._levels: list[Level] = []  # Those not yet judged, whether they were sent or not.
        self._depth = 0  # Of the running beams.
        self._unpaid = 0  # Steps since the free drafters last paid.
        self._free_name = "+".join(source.name for source in drafters.free)
        if self._model and gamma:
            self._model.schedule_prefill()

    def prepare(self) -> bool:
        """Does a slice of the draft model's long prefill. True if it is ready to propose."""
        if not (model := self._model) or not model.prefilling:
            return True
        started = self._policy.clock()
        ready = model.advance_prefill()
        self.seconds[model.name] += self._policy.clock() - started
        return ready

    def propose(
        self, beams: Beams, width: int, budget: Budget, target: SharedBranches
    ) -> list[Level]:
        model, sent, self._levels = self._model, list[Level](), []
        if model and model.borrowed:
            self._branches, self._opinions = target.lend(), {}
        elif self._branches:
            self._branches.prune(list(beams))
        reach, taken, self._depth = 1.0, 0, next(iter(beams)).depth
        while len(sent) < min(budget.depth, self._gamma or budget.depth) and taken < _MOST_ROWS:
            level = self._best_level(beams, width, width * reach, budget, taken)
            if level is None or not level.beams:
                break
            sent.append(level)
            beams, reach, taken = (
                level.beams,
                reach * level.standing.value,
                taken + len(level.beams),
            )
        if model and model.borrowed:
            target.reclaim()
        paid = any(level.drafter == self._free_name for level in sent)
        self._unpaid = 0 if paid else self._unpaid + 1
        return sent

    def observe(self, before: Beams, logits: Sequence[Logits], after: Beams) -> None:
        """Hear one real step, with the target's logits for each beam before it."""
        for level in self._levels:
            if before.keys() <= level.parents.keys():
                level.standing.add(after.keys() <= level.beams.keys(), 1)
        for node, row in zip(before, logits, strict=True):
            self._opinions.pop(node, None)
            if node.offers:
                self._odds.learn(_voiced(node), int(row.argmax()))
                for source in self._free:
                    source.observe(self._context, [node], row[None])

    def _best_level(
        self, beams: Beams, width: int, worth: float, budget: Budget, taken: int
    ) -> Level | None:
        """`worth` is the tokens that it gives if it stands."""

        def profit(standing: Ratio, rows: int, seconds: float = 0.0) -> float:
            if taken + rows > len(budget.floors):
                return -math.inf
            price = sum(budget.floors[taken : taken + rows]) + budget.rate * seconds
            return worth * standing.value - price

        free, bar = None, 0.0
        if self._free and (self._gamma or self._unpaid % _ROUND < _TRIES):
            free = self._free_level(beams, width)
            bar = max(profit(free.standing, len(free.beams)), 0) if free.beams else 0
        model, depth = self._model, next(iter(beams)).depth
        if model and len(self._context.text) + depth <= model.model.context:
            wider = width + (width + 3) // 4
            standing = self._policy.standing((model.name, width), 0.8 if model.borrowed else 0.5)
            seconds = model.record.seconds(len(beams))
            reading = 0.0 if self._branches else model.catch_up_seconds()
            curious = not taken and model.record.credit >= seconds + reading
            if (
                self._gamma
                or curious
                or profit(standing, wider, seconds + reading / _HORIZON) > bar
            ):
                model.record.credit = 0
                if not self._branches and model.far_behind:
                    model.schedule_prefill()
                    return free if bar > 0 else None
                self._score(model, beams)
                level = Level(
                    model.name,
                    beams,
                    self._next(beams, self._opinions.__getitem__, wider),
                    standing,
                )
                self._levels.append(level)
                if self._gamma or profit(standing, wider) > bar:
                    return level
        return free if self._gamma or bar > 0 else None

    def _free_level(self, beams: Beams, width: int) -> Level:
        started, opinions = self._policy.clock(), {node: self._pooled(node) for node in beams}
        guessed = self._next(beams, opinions.__getitem__, width)
        # A step stands or falls with the beam that is hardest to foresee.
        sureness = min(max(opinion.values(), default=0) for opinion in opinions.values())
        name, grade = self._free_name, int(4 * sureness)
        standing = self._policy.standing((name, width, grade), (grade / 5) ** 2)
        self._levels.append(level := Level(name, beams, guessed, standing))
        self.seconds[name] += self._policy.clock() - started
        return level

    def _pooled(self, node: Node) -> Opinion:
        unasked: list[Node] = []
        ancestor: Node | None = node
        while ancestor and not ancestor.offers:
            unasked.append(ancestor)
            ancestor = ancestor.parent
        for each in reversed(unasked):
            for source in self._free:
                each.hear(
                    Candidates.of(source.name, source.trust, source.candidates(self._context, each))
                )
        return self._odds.chances(_voiced(node))

    def _score(self, model: DraftModel, beams: Beams) -> None:
        started, sampler = self._policy.clock(), self._context.sampler
        if self._branches is None:
            root = next(iter(beams))
            while root.parent:
                root = root.parent
            self._branches = SharedBranches(model.read_all(), root)
        # Guesses that lead to these may be beams next, and a node can be scored only once.
        nodes: list[Node] = []
        level = list(beams)
        while level := [n for n in level if n.depth >= self._depth and n not in self._opinions]:
            nodes = level + nodes
            level = list(dict.fromkeys(node.parent for node in level if node.parent))
        if nodes:
            logits = model.run(*self._branches.segments(nodes))
            for node, row in zip(nodes, logits, strict=True):
                steered = sampler.steered(row, node.branch())
                (tokens,), (chances,) = top_k(steered[None], len(beams) + 4)
                self._opinions[node] = dict(zip(tokens, chances, strict=True))
        self.seconds[model.name] += self._policy.clock() - started

    def _next(self, beams: Beams, opinion: Callable[[Node], Opinion], width: int) -> Beams:
        candidates = (
            (score + math.log(chance), node, token)
            for node, score in beams.items()
            for token, chance in opinion(node).items()
            if chance > 0 and token not in self._context.end_tokens
        )
        best = heapq.nlargest(width, candidates, key=lambda candidate: candidate[0])
        return {node.child(token): score for score, node, token in best}


def _voiced(node: Node) -> list[Candidates]:
    return [offer for offer in node.offers.values() if offer.log_odds]
