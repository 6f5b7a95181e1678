"""A chain from one draft model, whose length follows a method's own rule and never the clock."""

from foredraft.control.length_rules import LengthRule
from foredraft.control.policy import DraftPolicy
from foredraft.core.draft import Budget, Draft, Guess, Logits, Verdict
from foredraft.drafters.chain import ChainDrafter
from foredraft.drafters.context import DraftContext
from foredraft.drafters.model import DrafterSet


class RuleDrafter(ChainDrafter):
    def __init__(
        self, drafters: DrafterSet, context: DraftContext, policy: DraftPolicy, pace: LengthRule
    ) -> None:
        super().__init__(drafters, context, policy, pace.longest)
        self._pace = pace

    def propose(self, budget: Budget) -> Draft:
        (model,), sampler, pace = self._drafters.models, self._context.sampler, self._pace
        self._nodes, self._sampled, guesses = [node := self._root()], {}, []
        while node.depth < min(budget.depth, pace.longest) and not self._context.ends_at(node):
            if model.can_score(node):
                self._consult(model, node, budget)
            if model.name not in node.offers:  # Its context is full.
                break
            self._ranked(node)  # The free sources must see every node.
            logits, branch = model.logits(node), node.branch()
            confidences = sampler.confidences(logits, branch)
            if not confidences.max() >= pace.least_top:
                break
            q = None if self._context.coupled or sampler.greedy else model.distribution(node)
            token = sampler.draw(logits, branch) if q is None else sampler.dice.pick(q)
            guesses.append(Guess(token, node.depth - 1, model.name, q))
            self._nodes.append(node := node.child(token))
            if confidences[token] < pace.least_guess:
                break
        return Draft(guesses)

    def observe(self, draft: Draft, verdict: Verdict, logits: Logits) -> None:
        self._pace.hear(len(verdict.path), len(draft.guesses))
        super().observe(draft, verdict, logits)
