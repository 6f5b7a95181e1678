"""Lenience (Leviathan et al. 2023): no token becomes more than 1 / lenience times as likely."""

from dataclasses import dataclass

from foredraft.core.draft import Draft, Logits, Verdict
from foredraft.core.sampling import Sampler
from foredraft.core.scores import on_host
from foredraft.verifiers.rejection import by_rejection


@dataclass(frozen=True)
class Lenient:
    exact = False
    coupled = False

    lenience: float = 0.5

    def verify(self, draft: Draft, logits: Logits, sampler: Sampler) -> Verdict:
        if not sampler.greedy or self.lenience == 1:  # At 1, not even a tie may pass.
            return by_rejection(draft, logits, sampler, self.lenience)
        logits = on_host(logits)
        tokens: list[int] = []
        for drafted in draft.guesses:
            p = sampler.confidences(logits[len(tokens)], tokens)
            if not p[drafted.token] >= self.lenience * p.max():
                break
            tokens.append(drafted.token)
        return Verdict(list(range(len(tokens))), sampler.draw(logits[len(tokens)], tokens))
