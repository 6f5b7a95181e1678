"""Drafts the tokens that a grammar forces, which the target always accepts."""

from foredraft.core.draft import Logits
from foredraft.drafters.context import DraftContext, Node
from foredraft.grammar.constraints import DraftConstraint


class GrammarDrafter:
    name = "grammar"
    trust = 2.0
    lasting = False

    def __init__(self, grammar: DraftConstraint) -> None:
        self._grammar = grammar

    def candidates(self, context: DraftContext, node: Node) -> dict[int, float]:
        token = self._grammar.forced([*context.text, *node.branch()])
        return {} if token is None else {token: 0.99}

    def observe(self, context: DraftContext, nodes: list[Node], logits: Logits) -> None:
        """It needs only the text."""
