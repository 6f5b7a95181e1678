"""An n-gram model of the target itself, which knows a conversation's language before it starts."""

from bisect import bisect_left, bisect_right
from functools import lru_cache

import numpy as np

from foredraft.core.draft import Logits
from foredraft.drafters.context import DraftContext, Node
from foredraft.drafters.recycle import imitating
from foredraft.drafters.samples import ORDER, WIDTH, Samples

# In samples: how much the estimate from a shorter context weighs beside those of a longer one.
_BACK_OFF = (2.0, 1.5, 1.0, 0.7)
_MAX_SAMPLES = 192  # Of one context, that are read.
_REMEMBERED = 20_000  # Contexts.

Successors = tuple[list[int], list[float]]


class Ngrams:
    """It holds nothing of a request, so all share one."""

    name = "ngram"
    trust = 0.85
    lasting = True

    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self._columns: list[list[int]] = samples.contexts.T.tolist()
        self._estimate = lru_cache(_REMEMBERED)(self._interpolated)

    def successors(self, context: list[int]) -> Successors:
        """For a context that starts with the latest token."""
        first, end, spans = 0, len(self.samples), []
        for column, token in zip(self._columns, context, strict=False):
            first, end = (
                bisect_left(column, token, first, end),
                bisect_right(column, token, first, end),
            )
            if first == end:
                break
            spans.append((first, end))
        return self._estimate(tuple(spans))

    def candidates(self, context: DraftContext, node: Node) -> dict[int, float]:
        latest = [*context.text[-ORDER:], *node.branch()][: -ORDER - 1 : -1]
        tokens, weights = self.successors(latest)
        return imitating(context, node, tokens, weights)

    def observe(self, context: DraftContext, nodes: list[Node], logits: Logits) -> None:
        """It learns nothing from users' text."""

    def _interpolated(self, spans: tuple[tuple[int, int], ...]) -> Successors:
        """`spans` has the samples that share the context's last token, its last two, and so on."""
        if not spans:
            return [], []
        (first, end), back_off = spans[-1], _BACK_OFF[len(spans) - 1]
        rows = slice(first, end, -((first - end) // _MAX_SAMPLES))
        tokens, inverse = np.unique(self.samples.successors[rows].ravel(), return_inverse=True)
        sums = np.bincount(inverse, self.samples.probabilities[rows].ravel())
        best = np.argsort(-sums)[:WIDTH]
        weights = dict(zip(tokens[best].tolist(), sums[best].tolist(), strict=True))
        for token, weight in zip(*self._estimate(spans[:-1]), strict=True):
            weights[token] = weights.get(token, 0) + back_off * weight
        total = len(inverse) / WIDTH + back_off
        kept = sorted(weights, key=weights.__getitem__, reverse=True)[:WIDTH]
        return kept, [weights[token] / total for token in kept]
