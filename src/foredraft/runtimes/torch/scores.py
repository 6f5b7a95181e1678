"""Operations on logits that stay on the model's device."""

import math
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft.core import scores
from foredraft.core.draft import Draft, Logits
from foredraft.core.draws import draws_at_once
from foredraft.core.sampling import Sampler, Sampling

_HOST = "cpu"  # The device whose memory NumPy can share.


def as_logits(rows: Tensor) -> Logits:
    rows = rows.float()
    return rows.numpy() if rows.device.type == _HOST else cast(Logits, rows)


def _copy(values: Tensor) -> Tensor:
    return values.clone()


def _on_host(values: Tensor) -> Logits:
    return values.cpu().numpy()


def _beside(values: Tensor, others: NDArray[Any]) -> Tensor:
    return torch.as_tensor(others, device=values.device)


def _top_k(rows: Tensor, k: int) -> tuple[list[list[int]], list[list[float]]]:
    best, tokens = rows.topk(min(k, rows.shape[1]))
    probabilities = (best - rows.logsumexp(1, keepdim=True)).exp().nan_to_num(0)
    both = torch.stack([tokens.int(), probabilities.float().view(torch.int32)]).cpu().numpy()
    return both[0].tolist(), both[1].view(np.float32).tolist()


def _kth_largest(values: Tensor, k: int) -> float:
    return float(values.topk(k).values[-1])


def _nucleus_floor(values: Tensor, mass: float, temperature: float) -> float:
    return float(_nucleus_floors(values[None], mass, temperature))


def _nucleus_floors(rows: Tensor, mass: float, temperature: float) -> Tensor:
    """[rows, 1]"""
    ranked = rows.sort(descending=True).values
    wide = _widened(ranked)
    total = ((wide - wide[:, :1]) / temperature).exp().cumsum(1)
    return ranked.gather(1, (total[:, :-1] < mass * total[:, -1:]).sum(1, keepdim=True))


def _widened(values: Tensor) -> Tensor:
    return values if values.is_mps else values.double()  # MPS has no float64.


def _draws_at_once(rows: Tensor, draft: Draft, sampler: Sampler) -> dict[int, int]:
    """With one transfer to the host. A penalty or a constraint needs each node's own history."""
    if sampler.steers:
        return {}
    if not sampler.greedy:
        depths = [0, *draft.depths()]
        noise = np.stack([sampler.noise(at)[: rows.shape[1]] for at in range(max(depths) + 1)])
        rows = _filtered(rows[: len(depths)], sampler.sampling) + _beside(rows, noise)[depths]
    tokens = rows.argmax(1, keepdim=True)
    tokens = tokens.where(rows.gather(1, tokens).isfinite(), -1)
    return {row: token for row, [token] in enumerate(tokens.tolist()) if token >= 0}


def _filtered(rows: Tensor, sampling: Sampling) -> Tensor:
    """`Sampler.filtered` for every row, with thresholds that stay on the device."""

    def cut_below(floors: Tensor) -> Tensor:
        return rows.masked_fill(rows < floors, -math.inf)

    if 0 < sampling.top_k < rows.shape[1]:
        rows = cut_below(rows.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        rows = cut_below(_nucleus_floors(rows, sampling.top_p, sampling.temperature))
    if sampling.min_p > 0:
        best = _widened(rows.amax(1, keepdim=True))
        rows = cut_below((best + sampling.temperature * math.log(sampling.min_p)).float())
    return rows


_VERSIONS: dict[Any, Any] = {
    draws_at_once: _draws_at_once,
    scores.copy: _copy,
    scores.on_host: _on_host,
    scores.beside: _beside,
    scores.top_k: _top_k,
    scores.kth_largest: _kth_largest,
    scores.nucleus_floor: _nucleus_floor,
}
for _function, _version in _VERSIONS.items():
    _function.register(Tensor, _version)
