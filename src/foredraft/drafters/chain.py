"""The classic draft: one guess after another."""

from dataclasses import replace

from foredraft.control.policy import DraftPolicy, budget_for
from foredraft.core.draft import Budget, Draft, Guess
from foredraft.drafters.context import DraftContext, Node
from foredraft.drafters.model import DrafterSet, DraftModel
from foredraft.drafters.tree import Selection, TreeDrafter, author


class ChainDrafter(TreeDrafter):
    """For a fixed γ, and for rules that need guesses sampled from the draft.

    Who guesses at a position, and whether anyone does, is settled before the guess is sampled:
    a sampled guess that could be dropped for its value would bias the answer.
    """

    def __init__(
        self, drafters: DrafterSet, context: DraftContext, policy: DraftPolicy, gamma: int | None
    ) -> None:
        super().__init__(drafters, context, policy)
        self._gamma = gamma
        self._sampled: dict[tuple[DraftModel, Node], int] = {}
        self._names = {s.name for s in drafters.free} | {model.name for model in drafters.models}
        for model in drafters.models if gamma else ():
            model.schedule_prefill()

    def propose(self, budget: Budget) -> Draft:
        budget = replace(budget, depth=min(budget.depth, self._gamma or len(budget.floors)))
        node, reach = self._root(), 1.0
        self._nodes, self._sampled, guesses = [node], {}, []
        while node.depth < budget.depth and not self._context.ends_at(node):
            floor = (
                0.0
                if self._gamma or self._predicted(node) is not None
                else budget.floors[node.depth]
            )
            model = self._model_for(node, reach, floor, budget)
            chance, token = self._prospect(node, model)
            if (reach := reach * chance) < floor or chance == 0:
                break
            if model and not self._context.coupled:
                q = model.distribution(node)
                guess = Guess(self._context.sampler.dice.pick(q), node.depth - 1, model.name, q)
                self._sampled[model, node] = guess.token
            else:
                voices = [offer for name, offer in node.offers.items() if name in self._names]
                guess = Guess(token, node.depth - 1, author(voices, token))
            guesses.append(guess)
            self._nodes.append(node := node.child(guess.token))
        return Draft(guesses)

    def _pick(self, model: DraftModel, node: Node) -> int | None:
        return self._sampled.get((model, node), super()._pick(model, node))

    def _prospect(self, node: Node, model: DraftModel | None) -> tuple[float, int]:
        """The chance that a guess after the node is accepted, and the likeliest token."""
        self._ranked(node)
        ranked = self._pool(offer for name, offer in node.offers.items() if name in self._names)
        chance, token = ranked[0] if ranked else (0.0, -1)
        if model and not self._context.coupled:
            # An empty offer means scores that are not numbers.
            chance = max(model.skill.value, 1e-3) if node.offers[model.name].log_odds else 0.0
        return chance, token

    def _model_for(
        self, node: Node, reach: float, floor: float, budget: Budget
    ) -> DraftModel | None:
        """The draft model that has scored the node, after a pass if one is called for."""
        if scored := [model for model in self._drafters.models if model.name in node.offers]:
            return max(scored, key=lambda model: model.trust)
        node.chance = reach
        options = self._options(self._drafters.models, Selection([node], floor), budget)
        choice = self._choose(options, budget) or (options[0] if self._gamma and options else None)
        if choice is None:
            return None
        self._consult(choice.model, node, budget)
        return choice.model

    def _consult(self, model: DraftModel, node: Node, budget: Budget) -> None:
        nodes = [node]
        if model.model.shape == "tree" and _takes_trees(model.subdraft):
            # To its own drafters, the model is a target that makes about two tokens a pass.
            cost = model.record.cost
            inner = budget_for(cost, 1, 2 / cost.seconds(1), budget.depth - 1)
            nodes = self._grow(node, model.subdraft.members().models, inner).nodes
        with self._timing(model.name):
            model.score([each for each in nodes if model.can_score(each)])


def _takes_trees(drafters: DrafterSet) -> bool:
    models = drafters.members().models
    return bool(drafters.free or models) and all(each.model.shape == "tree" for each in models)
