"""Drafts the next steps of a beam search by running one on the drafters' scores.

A step is accepted if its draft holds all of the target's own beams (Leviathan et al. 2023, A.4).
"""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from foredraft.control.beam_policy import BeamPolicy
from foredraft.control.estimates import MovingRatio
from foredraft.control.policy import DraftPolicy
from foredraft.core.draft import Budget, Logits
from foredraft.core.scores import top_k
from foredraft.drafters.branches import SharedBranches
from foredraft.drafters.context import DraftContext, Node, ask
from foredraft.drafters.model import DrafterSet, DraftModel
from foredraft.drafters.passes import Drafting

Beams = Mapping[Node, float]  # Each one's last node, and the sum of its log-probabilities.
NextTokens = dict[int, float]  # With their probabilities.

_MAX_TOKENS = 512  # Of one draft.


@dataclass(frozen=True)
class Level:
    """The draft for one step."""

    drafter: str
    parents: Beams
    beams: Beams
    acceptance: MovingRatio


class BeamDrafter:
    def __init__(
        self, drafters: DrafterSet, context: DraftContext, policy: DraftPolicy, gamma: int | None
    ) -> None:
        self._context, self._clock, self._gamma = context, policy.clock, gamma
        self._policy, self._calibrator = BeamPolicy(policy), policy.calibrator("beams")
        self._model_free = drafters.model_free
        self._model_free_name = "+".join(each.name for each in drafters.model_free)
        self._model_free_seconds = 0.0
        self._model = next((each for each in drafters.models if each.model.shape == "tree"), None)
        self._branches: SharedBranches | None = None  # In the draft model's KV cache,
        self._scored: dict[Node, NextTokens] = {}  # and what it has made of them.
        self._levels: list[Level] = []  # Of this step, whether they are verified or not.
        self._depth = 0  # Of the running beams.
        if self._model and gamma:
            self._model.schedule_prefill()

    @property
    def seconds(self) -> dict[str, float]:
        spent = {self._model_free_name: self._model_free_seconds}
        spent |= {self._model.name: self._model.seconds} if self._model else {}
        return {name: seconds for name, seconds in spent.items() if seconds}

    def prepare(self) -> bool:
        """Does a slice of the draft model's long prefill. True if none is left."""
        return self._model is None or self._model.advance_prefill()

    def propose(
        self, beams: Beams, width: int, budget: Budget, target: SharedBranches
    ) -> Drafting[list[Level]]:
        model, draft, self._levels = self._model, list[Level](), []
        if model and model.shares_cache:
            self._branches, self._scored = target.for_self_draft(), {}
        elif self._branches:
            self._branches.prune(list(beams))
        reach, taken, self._depth = 1.0, 0, next(iter(beams)).depth
        while len(draft) < min(budget.depth, self._gamma or budget.depth) and taken < _MAX_TOKENS:
            level = yield from self._best_level(beams, width, width * reach, budget, taken)
            if level is None or not level.beams:
                break
            draft.append(level)
            beams, reach = level.beams, reach * level.acceptance.value
            taken += len(beams)
        if model and model.shares_cache:
            target.drop_self_draft()
        self._policy.record_step(any(level.drafter == self._model_free_name for level in draft))
        return draft

    def observe(self, before: Beams, logits: Sequence[Logits], after: Beams) -> None:
        """Takes one step of the real search, with the target's logits for each beam before it."""
        for level in self._levels:
            if before.keys() <= level.parents.keys():
                level.acceptance.add(after.keys() <= level.beams.keys(), 1)
        for node, row in zip(before, logits, strict=True):
            self._scored.pop(node, None)
            if node.candidates:
                self._calibrator.update(node.candidates.values(), int(row.argmax()))
                for drafter in self._model_free:
                    drafter.observe(self._context, [node], row[None])

    def _best_level(
        self, beams: Beams, width: int, tokens: float, budget: Budget, taken: int
    ) -> Drafting[Level | None]:
        """`tokens` is what it adds if it is accepted, and `taken` the draft tokens before it."""
        policy, best, to_beat = self._policy, None, 0.0
        if self._model_free and (self._gamma or policy.wants_model_free):
            level = self._model_free_level(beams, width)
            gain = tokens * level.acceptance.value
            to_beat = max(policy.profit(gain, len(level.beams), taken, budget), 0)
            best = level if self._gamma or to_beat > 0 else None
        model, depth = self._model, next(iter(beams)).depth
        if not model or len(self._context.text) + depth > model.model.context:
            return best
        wider, acceptance = policy.model_level(model.name, width, model.shares_cache)
        profit = policy.profit(tokens * acceptance.value, wider, taken, budget) - to_beat
        prefill = 0.0 if self._branches else model.prefill_seconds()
        if not self._gamma and not policy.wants_pass(
            model.estimates, len(beams), prefill, profit / budget.rate, first=not taken
        ):
            return best
        if not self._branches and model.far_behind:
            model.schedule_prefill()
            return best
        yield from self._score(model, beams)
        drafted = self._next(beams, self._scored.__getitem__, wider)
        self._levels.append(level := Level(model.name, beams, drafted, acceptance))
        return level if self._gamma or profit > 0 else best

    def _model_free_level(self, beams: Beams, width: int) -> Level:
        started, ranked = self._clock(), {node: self._calibrated(node) for node in beams}
        drafted = self._next(beams, ranked.__getitem__, width)
        confidence = min(max(each.values(), default=0) for each in ranked.values())
        acceptance = self._policy.model_free_level(self._model_free_name, width, confidence)
        self._levels.append(level := Level(self._model_free_name, beams, drafted, acceptance))
        self._model_free_seconds += self._clock() - started
        return level

    def _calibrated(self, node: Node) -> NextTokens:
        unasked: list[Node] = []
        ancestor: Node | None = node
        while ancestor and not ancestor.candidates:
            unasked.append(ancestor)
            ancestor = ancestor.parent
        for each in reversed(unasked):
            for drafter in self._model_free:
                ask(drafter, self._context, each)
        return self._calibrator.probabilities(node.candidates.values())

    def _score(self, model: DraftModel, beams: Beams) -> Drafting[None]:
        if self._branches is None:
            root = next(iter(beams))
            while root.parent:
                root = root.parent
            self._branches = SharedBranches(model.prefill_all(), root)
        # Draft tokens that lead to these may be beams next, and a node can be scored only once.
        nodes: list[Node] = []
        level = list(beams)
        while level := [n for n in level if n.depth >= self._depth and n not in self._scored]:
            nodes = level + nodes
            level = list(dict.fromkeys(node.parent for node in level if node.parent))
        if nodes:
            logits = yield from model.run(*self._branches.segments(nodes))
            for node, row in zip(nodes, logits, strict=True):
                steered = self._context.sampler.steered(row, node.branch())
                (tokens,), (probabilities,) = top_k(steered[None], len(beams) + 4)
                self._scored[node] = dict(zip(tokens, probabilities, strict=True))

    def _next(self, beams: Beams, next_tokens: Callable[[Node], NextTokens], width: int) -> Beams:
        candidates = (
            (score + math.log(probability), node, token)
            for node, score in beams.items()
            for token, probability in next_tokens(node).items()
            if probability > 0 and token not in self._context.end_tokens
        )
        best = heapq.nlargest(width, candidates, key=lambda candidate: candidate[0])
        return {node.child(token): score for score, node, token in best}
