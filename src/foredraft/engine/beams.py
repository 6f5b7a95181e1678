"""Beam search, by the rules of transformers.

Draft tokens only fetch the logits of nodes that the search may come to. It goes on for as long as
it has those of all its beams, so its result is the same with any draft or with none.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from foredraft.core.batching import PassInput
from foredraft.core.contracts import Cache, PassOutput
from foredraft.core.draft import Budget, Draft, Logits
from foredraft.core.pausing import NotReadyError
from foredraft.core.results import Logprob
from foredraft.core.sampling import Sampler
from foredraft.core.scores import log_softmax, logprob_of, top_k
from foredraft.drafters.beams import BeamDrafter, Beams, Level
from foredraft.drafters.branches import SeparateBranches, SharedBranches
from foredraft.drafters.context import Node
from foredraft.drafters.passes import Drafting
from foredraft.engine.answer import Answer
from foredraft.engine.sequence import segment_for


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
        options: BeamOptions,
        reopen: Callable[[], Cache] | None = None,
    ) -> None:
        """`reopen` gives more caches, for a model that cannot verify a tree."""
        self.answer, self.decoding = answer, False
        self._sampler, self._cache, self._drafter, self._options = sampler, cache, drafter, options
        self._root = root = Node(sampler.text[-1])
        self._max_tokens = answer.max_length - len(sampler.text)
        self._branches = (
            SeparateBranches(cache, root, reopen) if reopen else SharedBranches(cache, root)
        )
        self._running: Beams = {root: 0.0}
        self._finished: list[tuple[float, Node]] = []  # Best first, by their penalised scores.
        # Of the running beams, and of draft tokens after them.
        self._logits: dict[Node, Logits] = {}
        self._logprobs: dict[Node, Logprob] = {}
        self._drafted: dict[Node, str] = {}  # Draft tokens that no beam has come to yet,
        self._accepted: dict[Node, str] = {}  # and those that one has.
        self._nodes: list[Node] = []  # Of the pass under way,
        self._levels: list[Level] = []  # which holds this draft.
        self._steps = 0  # That the search has taken with its logits.

    def due(self, budget: int) -> int:
        if self.decoding:
            return sum(node not in self._logits for node in self._running)
        return min(len(self._sampler.text) - self._cache.length, budget)

    def draft(self, tokens: int, budget: Callable[[int], Budget]) -> Drafting[PassInput]:
        if not self.decoding:
            self._nodes = [self._root]
            return PassInput([segment_for(self._cache, self._sampler.text, tokens, Draft())])
        if self._drafter and not self._drafter.prepare():
            raise NotReadyError
        self._branches.prune(list(self._running))
        self._nodes, self._levels = [n for n in self._running if n not in self._logits], []
        if self._drafter and isinstance(self._branches, SharedBranches):
            depth = self._max_tokens - self._nodes[0].depth - 1
            self._levels = yield from self._drafter.propose(
                self._running, self._options.beams, budget(depth), self._branches
            )
        for level in self._levels:
            fresh = [node for node in level.beams if node not in self._logits]
            self._nodes += fresh
            self._drafted |= dict.fromkeys(fresh, level.drafter)
            self.answer.counter.count_drafted(level.drafter, len(fresh), 0)
        return PassInput(self._branches.segments(self._nodes))

    def verify(self, output: PassOutput, clock: Callable[[], float]) -> int:
        logits = output.logits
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
            for node in self._running.keys() & self._drafted.keys():
                self._accepted[node] = self._drafted.pop(node)
                counter.count_drafted(self._accepted[node], 0, 1)
            if self._steps < len(self._levels) and self._running:
                counter.count_verified(self._steps, self._running.keys() <= self._logits.keys())
            self._steps += 1
        steps, self._steps = self._steps, 0
        counter.step(clock())
        if not self._running:
            self._conclude()
        return steps * self._options.beams

    def _advance(self) -> None:
        options, answer, before = self._options, self.answer, self._running
        # Enough that the beams stay full even if each one's best tokens end it.
        wanted = max(2, 1 + len(answer.end_tokens)) * options.beams
        candidates = [each for node in before for each in self._candidates(node, wanted)]
        candidates.sort(key=lambda candidate: -candidate[0])
        running: dict[Node, float] = {}
        length = next(iter(before)).depth + 1
        for rank, (score, parent, token) in enumerate(candidates[:wanted]):
            node = parent.child(token)
            ends = token in answer.end_tokens or answer.detokenizer.would_stop(node.branch)
            if not ends and length < self._max_tokens:
                running[node] = score
            elif rank < options.beams:
                self._finished.append((score / length**options.length_penalty, node))
            if answer.alternatives is not None:
                self._logprobs[node] = logprob_of(self._logits[parent], token, answer.alternatives)
            if len(running) == options.beams:
                break
        self._finished = sorted(self._finished, key=lambda each: -each[0])[: options.beams]
        if not running and not self._finished:
            node = next(iter(before))
            self._sampler.draw(self._logits[node], node.branch())  # It raises, with the cause.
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
        options = self._options
        if len(self._finished) < options.beams:
            return True
        if options.early_stopping == "never" and options.length_penalty > 0:
            length = self._max_tokens
        bound: float = max(running.values()) / length**options.length_penalty
        return options.early_stopping is not True and bound > self._finished[-1][0]

    def _conclude(self) -> None:
        node = self._root
        for token in self._finished[0][1].branch():
            drafter = self._accepted.get(node := node.children[token], "")
            origin: Literal["guess", "plain"] = "guess" if drafter else "plain"
            if reason := self.answer.add(token, origin, drafter, self._logprobs.get(node)):
                break
        self.answer.conclude(reason or "stop", self._drafter.seconds if self._drafter else {})
        self._root.dissolve()
