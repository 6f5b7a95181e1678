"""Token Recycling (Luo et al. 2024): drafts the target's last top tokens for the same context."""

import math

from foredraft.core.draft import Logits
from foredraft.core.scores import top_k
from foredraft.drafters.context import DraftContext, Node

_WIDTH = 8
_MAX_ENTRIES = 100_000  # Which only a table that requests share can reach.
# How much of its old confidence the target keeps in a new context that ends in the same token, or
# in the same two.
_AFTER_ONE, _AFTER_TWO = 0.4, 0.7


class Recycle:
    name = "recycle"
    trust = 0.9
    lasting = True

    def __init__(self) -> None:
        self._successors: dict[int | tuple[int, int], tuple[list[int], list[float]]] = {}

    def candidates(self, context: DraftContext, node: Node) -> dict[int, float]:
        known, kept = self._successors.get(_pair(context, node)), _AFTER_TWO
        if known is None:
            known, kept = self._successors.get(node.token), _AFTER_ONE
        return imitating(context, node, *known, kept) if known else {}

    def observe(self, context: DraftContext, nodes: list[Node], logits: Logits) -> None:
        if len(self._successors) > _MAX_ENTRIES:
            self._successors.clear()
        # Likelier nodes come first, so they are written last and win.
        rows = zip(nodes, *top_k(logits, _WIDTH), strict=True)
        for node, tokens, weights in reversed(list(rows)):
            self._successors[node.token] = self._successors[_pair(context, node)] = tokens, weights


def imitating(
    context: DraftContext, node: Node, tokens: list[int], weights: list[float], kept: float = 1
) -> dict[int, float]:
    """Confidences from probabilities, with the noise that the target will sample with there."""
    total = 1.0
    if context.noisy and tokens:
        rest = max(1 - sum(weights), 0) * math.exp(min(context.sampler.sampling.temperature, 30))
        noise = context.sampler.noise(node.depth)[tokens].tolist()
        weights = [w * math.exp(min(g, 60)) for w, g in zip(weights, noise, strict=True)]
        total = sum(weights) + rest + 1e-30
    return {token: kept * weight / total for token, weight in zip(tokens, weights, strict=True)}


def _pair(context: DraftContext, node: Node) -> tuple[int, int]:
    return node.parent.token if node.parent else context.text[-2:][0], node.token
