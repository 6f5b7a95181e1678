"""A whole block is accepted if the target is confident over it, on average."""

from dataclasses import dataclass, field
from statistics import fmean

from foredraft.core.draft import Draft, Logits, Verdict
from foredraft.core.sampling import Sampler
from foredraft.core.scores import on_host
from foredraft.verifiers.match import Match


@dataclass
class Threshold:
    exact = False
    coupled = True

    threshold: float = 0.9
    # What is averaged: the target's top probability, or its probability of each draft token.
    threshold_of: str = "top"
    _until: int = field(default=0, init=False)  # The target decodes up to this length.

    def verify(self, draft: Draft, logits: Logits, sampler: Sampler) -> Verdict:
        tokens, length = [drafted.token for drafted in draft.guesses], len(sampler.text)
        if tokens and length >= self._until:
            logits = on_host(logits)
            if self._passes(tokens, logits, sampler):
                return Verdict(list(range(len(tokens))), sampler.draw(logits[len(tokens)], tokens))
            self._until = length + len(tokens)
        # Draft tokens that match its own choice save passes, and change nothing.
        return Match().verify(draft.within(max(self._until - length - 1, 0)), logits, sampler)

    def _passes(self, tokens: list[int], logits: Logits, sampler: Sampler) -> bool:
        if self.threshold == 1:  # Which only rounding could reach.
            return False
        values = []
        for node, token in enumerate(tokens):
            p = sampler.confidences(logits[node], tokens[:node])
            if not p[token] > 0:  # A constraint forbids it.
                return False
            values.append(p.max() if self.threshold_of == "top" else p[token])
        return fmean(values) >= self.threshold
