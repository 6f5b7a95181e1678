"""Operations on logits that stay on the model's device."""

from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft.core import scores
from foredraft.core.draft import Logits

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
    return tokens.tolist(), probabilities.tolist()


def _kth_largest(values: Tensor, k: int) -> float:
    return float(values.topk(k).values[-1])


def _nucleus_floor(values: Tensor, mass: float, temperature: float) -> float:
    ranked = values.sort(descending=True).values
    wide = ranked if ranked.is_mps else ranked.double()  # MPS has no float64.
    total = ((wide - wide[0]) / temperature).exp().cumsum(0)
    return float(ranked[(total[:-1] < mass * total[-1]).sum()])


_VERSIONS: dict[Any, Any] = {
    scores.copy: _copy,
    scores.on_host: _on_host,
    scores.beside: _beside,
    scores.top_k: _top_k,
    scores.kth_largest: _kth_largest,
    scores.nucleus_floor: _nucleus_floor,
}
for _function, _version in _VERSIONS.items():
    _function.register(Tensor, _version)
