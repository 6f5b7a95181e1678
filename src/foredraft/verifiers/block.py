"""Block verification (Sun et al. 2024): it accepts or rejects draft tokens jointly."""

from dataclasses import dataclass

import numpy as np

from foredraft.core.draft import Draft, Logits, Verdict
from foredraft.core.sampling import Sampler
from foredraft.core.scores import on_host


@dataclass(frozen=True)
class Block:
    exact = True
    coupled = False

    def verify(self, draft: Draft, logits: Logits, sampler: Sampler) -> Verdict:
        """Accept the longest prefix of a chain that passes its test."""
        logits = on_host(logits)
        tokens = [drafted.token for drafted in draft.guesses]
        weight, kept, residual = 1.0, 0, None
        for node, drafted in enumerate(draft.guesses):
            p = sampler.distribution(logits[node], tokens[:node])
            q = drafted.drawn_from(len(p))
            rest = np.maximum(weight * p - q, 0)
            if weight == 1:  # It passes for sure. If nothing is left, so does a longer one.
                kept, residual = node, rest if rest.any() else p
            elif sampler.dice.chance((mass := rest.sum()) / (mass + (1 - weight))):
                kept, residual = node, rest
            if not (weight := min(1.0, weight * p[drafted.token] / q[drafted.token])):
                break
        if residual is None or sampler.dice.chance(weight):
            kept, residual = len(tokens), sampler.distribution(logits[len(tokens)], tokens)
        return Verdict(list(range(kept)), sampler.dice.pick(residual))
