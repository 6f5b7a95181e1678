"""Builds a chain from one draft model, whose length follows a length rule and never the clock."""

from foredraft.control.length_rules import LengthRule
from foredraft.control.policy import DraftPolicy
from foredraft.core.draft import Budget, Draft, Guess, Logits, Verdict
from foredraft.drafters.chain import ChainDrafter
from foredraft.drafters.context import DraftContext
from foredraft.drafters.model import DrafterSet
from foredraft.drafters.passes import Drafting


class RuleDrafter(ChainDrafter):
    def __init__(
        self, drafters: DrafterSet, context: DraftContext, policy: DraftPolicy, rule: LengthRule
    ) -> None:
        super().__init__(drafters, context, policy, rule.max_length)
        self._rule = rule

    def propose(self, budget: Budget) -> Drafting[Draft]:
        (model,), sampler, rule = self._drafters.models, self._context.sampler, self._rule
        self._nodes, self._sampled, guesses = [node := self._begin_step(budget)], {}, []
        while node.depth < min(budget.depth, rule.max_length) and not self._context.ends_at(node):
            if model.can_score(node):
                yield from self._score(model, node, budget)
            if model.name not in node.candidates:  # Its context is full.
                break
            self._ranked(node)  # The model-free drafters must see every node.
            logits, branch = model.logits(node), node.branch()
            confidences = sampler.confidences(logits, branch)
            if not confidences.max() >= rule.min_top_probability:
                break
            q = None if self._context.coupled or sampler.greedy else model.distribution(node)
            token = sampler.draw(logits, branch) if q is None else sampler.dice.pick(q)
            guesses.append(Guess(token, node.depth - 1, model.name, q))
            self._nodes.append(node := node.child(token))
            if confidences[token] < rule.min_token_probability:
                break
        return Draft(guesses)

    def observe(self, draft: Draft, verdict: Verdict, logits: Logits) -> None:
        self._rule.update(len(verdict.path), len(draft.guesses))
        super().observe(draft, verdict, logits)
