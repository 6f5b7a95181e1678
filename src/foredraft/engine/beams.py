"""Beam search, by the rules of transformers.

Guesses only fetch the logits of nodes that the search may come to. It goes on for as long as it has
those of all its beams, so its result is the same with any guesses or with none.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from foredraft.core.contracts import Cache, Segment
from foredraft.core.draft import Budget, Draft, Logits
from foredraft.core.pausing import NotReadyError
from foredraft.core.results import Logprob
from foredraft.core.sampling import Sampler
from foredraft.core.scores import log_softmax, logprob_of, top_k
from foredraft.drafters.beams import BeamDrafter, Beams, Level
from foredraft.drafters.branches import SeparateBranches, SharedBranches
from foredraft.drafters.context import Node
from foredraft.engine.answer import Answer
from foredraft.engine.sequence import drafted


@dataclass(frozen=True)
class BeamOptions:
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False


class BeamSearch:
    def __init__(
        self,
        sampler: Sampler,
        cache: Cache,
        drafter: BeamDrafter | None,
        answer: Answer,
        rules: BeamOptions,
        reopen: Callable[[], Cache] | None = None,
    ) -> None:
        """`reopen` gives more caches, for a model that cannot check a tree."""
        self.answer, self.decoding = answer, False
        self._sampler, self._cache, self._drafter, self._rules = sampler, cache, drafter, rules
        self._root = root = Node(sampler.text[-1])
        self._most = answer.max_length - len(sampler.text)
        self._branches = (
            SeparateBranches(cache, root, reopen) if reopen else SharedBranches(cache, root)
        )
        self._running: Beams = {root: 0.0}
        self._finished: list[tuple[float, Node]] = []  # Best first, by their penalised scores.
        self._logits: dict[Node, Logits] = {}  # Of the running beams, and of guesses past them.
        self._logprobs: dict[Node, Logprob] = {}
        self._guessed: dict[Node, str] = {}  # Guesses that no beam has come to yet,
        self._credited: dict[Node, str] = {}  # and those that one has.
        self._nodes: list[Node] = []  # Of the pass under way,
        self._levels: list[Level] = []  # which holds these guesses.
        self._steps = 0  # That the search has taken with its logits.

    def due(self, spare: int) -> int:
        if self.decoding:
            return sum(node not in self._logits for node in self._running)
        return min(len(self._sampler.text) - self._cache.length, spare)

    def extend(self, rows: int, plan: Callable[[int], Budget]) -> Sequence[Segment]:
        if not self.decoding:
            self._nodes = [self._root]
            return [drafted(self._cache, self._sampler.text, rows, Draft())]
        if self._drafter and not self._drafter.prepare():
            raise NotReadyError
        self._branches.prune(list(self._running))
        self._nodes, self._levels = [n for n in self._running if n not in self._logits], []
        if self._drafter and isinstance(self._branches, SharedBranches):
            budget = plan(self._most - self._nodes[0].depth - 1)
            self._levels = self._drafter.propose(
                self._running, self._rules.beams, budget, self._branches
            )
        for level in self._levels:
            fresh = [node for node in level.beams if node not in self._logits]
            self._nodes += fresh
            self._guessed |= dict.fromkeys(fresh, level.drafter)
            self.answer.counter.count_drafted(level.drafter, len(fresh), 0)
        return self._branches.segments(self._nodes)

    def settle(self, logits: Logits, clock: Callable[[], float]) -> int:
        if not self.decoding:
            self._cache.commit(range(self._cache.pending))
            if not len(logits):
                return 0
            self.decoding = True
        if not self._steps:  # Or else it has had to wait for a grammar, and now goes on.
            self._logits.update(zip(self._nodes, logits, strict=True))
        counter = self.answer.counter
        while self._running and self._running.keys() <= self._logits.keys():
            self._advance()
            for node in self._running.keys() & self._guessed.keys():
                self._credited[node] = self._guessed.pop(node)
                counter.count_drafted(self._credited[node], 0, 1)
            if self._steps < len(self._levels) and self._running:
                counter.count_verified(self._steps, self._running.keys() <= self._logits.keys())
            self._steps += 1
        steps, self._steps = self._steps, 0
        counter.step(clock())
        if not self._running:
            self._conclude()
        return steps * self._rules.beams

    def _advance(self) -> None:
        rules, answer, before = self._rules, self.answer, self._running
        # Enough that the beams stay full even if each one's best tokens end it.
        wanted = max(2, 1 + len(answer.end_tokens)) * rules.beams
        candidates = [each for node in before for each in self._candidates(node, wanted)]
        candidates.sort(key=lambda candidate: -candidate[0])
        running: dict[Node, float] = {}
        length = next(iter(before)).depth + 1
        for rank, (score, parent, token) in enumerate(candidates[:wanted]):
            node = parent.child(token)
            ends = token in answer.end_tokens or answer.detokenizer.would_stop(node.branch)
            if not ends and length < self._most:
                running[node] = score
            elif rank < rules.beams:
                self._finished.append((score / length**rules.length_penalty, node))
            if answer.alternatives is not None:
                self._logprobs[node] = logprob_of(self._logits[parent], token, answer.alternatives)
            if len(running) == rules.beams:
                break
        self._finished = sorted(self._finished, key=lambda each: -each[0])[: rules.beams]
        if not running and not self._finished:
            self._sampler.draw(
                self._logits[node := next(iter(before))], node.branch()
            )  # It raises.
        if self._drafter:
            self._drafter.observe(before, [self._logits[node] for node in before], running)
        self._running = running if running and self._can_improve(running, length) else {}
        # What is left lies past the running beams.
        ahead = {node for node in self._running if node in self._logits}
        for node in self._logits:
            if node.parent in ahead:
                ahead.add(node)
        self._logits = {node: row for node, row in self._logits.items() if node in ahead}

    def _candidates(self, node: Node, count: int) -> list[tuple[float, Node, int]]:
        scores = self._sampler.steered(log_softmax(self._logits[node]), node.branch())
        tokens = top_k(scores[None], min(count, 1024))[0][0]
        totals = (scores[tokens] + np.float32(self._running[node])).tolist()
        return [(s, node, t) for s, t in zip(totals, tokens, strict=True) if math.isfinite(s)]

    def _can_improve(self, running: Beams, length: int) -> bool:
        rules = self._rules
        if len(self._finished) < rules.beams:
            return True
        if rules.early_stopping == "never" and rules.length_penalty > 0:
            length = self._most
        hope: float = max(running.values()) / length**rules.length_penalty
        return rules.early_stopping is not True and hope > self._finished[-1][0]

    def _conclude(self) -> None:
        node = self._root
        for token in self._finished[0][1].branch():
            drafter = self._credited.get(node := node.children[token], "")
            origin: Literal["guess", "plain"] = "guess" if drafter else "plain"
            if reason := self.answer.add(token, origin, drafter, self._logprobs.get(node)):
                break
        self.answer.conclude(reason or "stop", self._drafter.seconds if self._drafter else {})
        self._root.dissolve()
