"""Merges a LoRA adapter into a module that transformers has loaded."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from foredraft.core.errors import ModelError
from foredraft.hub.lora import MERGE_IT, Lora


@torch.no_grad()
def merge(lora: Lora, module: Any) -> None:
    weights = dict(module.named_parameters(remove_duplicate=False))
    lora.require_all_used(weights)
    for name in sorted(lora.names):
        weight, (owner_name, _, attribute) = weights[name], name.rpartition(".")
        if weight.is_meta or not weight.is_floating_point():
            raise ModelError(f"{name} is quantized or on disk, so no adapter fits it. {MERGE_IT}")
        owner, values = module.get_submodule(owner_name), weight.float().cpu().numpy()
        if replacement := lora.replacement([name], values.shape):
            values = replacement.values().reshape(values.shape)
        axes = (1, 0) if isinstance(owner, Conv1D) and values.ndim == 2 else range(values.ndim)
        if change := lora.change([name], values.transpose(axes).shape):
            values = change.merged(values.transpose(axes)).transpose(axes)
        # A new parameter, so that one that is tied to it stays as it was.
        merged = torch.from_numpy(values).contiguous().to(weight.device, weight.dtype)
        setattr(owner, attribute, torch.nn.Parameter(merged, requires_grad=False))
