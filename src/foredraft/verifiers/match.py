"""Gumbel coupling (Daliri et al. 2024): a seed gives the same tokens with any drafter."""

from dataclasses import dataclass

from foredraft.core.draft import ROOT, Draft, Logits, Verdict
from foredraft.core.draws import draws_at_once
from foredraft.core.sampling import Sampler


@dataclass(frozen=True)
class Match:
    exact = True
    coupled = True

    def verify(self, draft: Draft, logits: Logits, sampler: Sampler) -> Verdict:
        """Accept draft tokens for as long as they equal what the target samples."""
        path: list[int] = []
        node, drawn = ROOT, draws_at_once(logits, draft, sampler)
        while True:
            if (token := drawn.get(node + 1)) is None:
                token = sampler.draw(logits[node + 1], draft.branch(node))
            if (child := draft.child(node, token)) is None:
                return Verdict(path, token)
            path.append(node := child)
