"""Speculative sampling (Leviathan et al. 2023; Chen et al. 2023)."""

from dataclasses import dataclass

import numpy as np

from foredraft.core.draft import Draft, Logits, Verdict
from foredraft.core.sampling import Sampler
from foredraft.core.scores import on_host


@dataclass(frozen=True)
class Rejection:
    exact = True
    coupled = False

    def verify(self, draft: Draft, logits: Logits, sampler: Sampler) -> Verdict:
        return by_rejection(draft, logits, sampler)


def by_rejection(draft: Draft, logits: Logits, sampler: Sampler, lenience: float = 1.0) -> Verdict:
    """Accept each draft token of a chain with probability min(1, p / (lenience q))."""
    logits = on_host(logits)
    tokens = [drafted.token for drafted in draft.guesses]
    for node, drafted in enumerate(draft.guesses):
        p = sampler.distribution(logits[node], tokens[:node])
        q = drafted.drawn_from(len(p))
        if not sampler.dice.chance(min(1.0, p[drafted.token] / (lenience * q[drafted.token]))):
            residual = np.maximum(p - q, 0)
            # Only rounding can reject a token when p and q agree everywhere.
            correction = sampler.dice.pick(residual if residual.any() else p)
            return Verdict(list(range(node)), correction)
    bonus = sampler.dice.pick(sampler.distribution(logits[len(tokens)], tokens))
    return Verdict(list(range(len(tokens))), bonus)
