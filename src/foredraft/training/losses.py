"""The divergences of DistillSpec (Zhou et al. 2023), over the target's top-k tokens.

The other tokens are merged into one, so each loss is a lower bound of the full divergence.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_FLOOR = 1e-6  # For the target. Below it, float32 cannot tell what is left of a sum of 1.


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _jensen_shannon(log_p: Tensor, log_q: Tensor) -> Tensor:
    log_mean = torch.logaddexp(log_p, log_q) - math.log(2)
    return (_kl(log_p, log_mean) + _kl(log_q, log_mean)) / 2


_DIVERGENCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "forward-kl": _kl,
    "reverse-kl": lambda log_p, log_q: _kl(log_q, log_p),
    "js": _jensen_shannon,
    "tv": lambda log_p, log_q: (log_p.exp() - log_q.exp()).abs().sum(-1) / 2,
}


def divergence(name: str, logits: Tensor, tokens: Tensor, probabilities: Tensor) -> Tensor:
    """[positions], from the draft's [positions, vocabulary] and the target's [positions, kept]."""
    # A token that the draft lacks, or that the target rules out, belongs with the others.
    kept = (tokens < logits.shape[1]) & (probabilities > 0)
    log_q = logits.log_softmax(-1).gather(-1, tokens * kept).where(kept, math.log(_FLOOR))
    p = probabilities * kept
    p_rest, q_rest = 1 - p.sum(-1, keepdim=True), 1 - (log_q.exp() * kept).sum(-1, keepdim=True)
    return _DIVERGENCES[name](
        torch.cat([p, p_rest], -1).clamp(min=_FLOOR).log(),
        torch.cat([log_q, q_rest.clamp(min=_FLOOR).log()], -1),
    )
