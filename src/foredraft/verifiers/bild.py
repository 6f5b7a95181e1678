"""The Big Little Decoder (Kim et al. 2023)."""

import math
from dataclasses import dataclass

from foredraft.control.length_rules import LengthRule
from foredraft.core.draft import Draft, Logits, Verdict
from foredraft.core.sampling import Sampler
from foredraft.core.scores import on_host


@dataclass(frozen=True)
class BigLittle:
    exact = False
    coupled = True

    fallback: float = 0.6
    rollback: float = 2.0

    def length_rule(self) -> LengthRule:
        """The small model drafts for as long as it is confident."""
        return LengthRule(max_length=10, min_top_probability=self.fallback)

    def verify(self, draft: Draft, logits: Logits, sampler: Sampler) -> Verdict:
        """Roll back to the first token whose −ln p exceeds the threshold, and replace it."""
        logits = on_host(logits)
        tokens: list[int] = []
        for drafted in draft.guesses:
            p = sampler.confidences(logits[len(tokens)], tokens)[drafted.token]
            if not p > 0 or -math.log(p) > self.rollback:
                break
            tokens.append(drafted.token)
        return Verdict(list(range(len(tokens))), sampler.draw(logits[len(tokens)], tokens))
