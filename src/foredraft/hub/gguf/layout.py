"""A GGUF's tensors under the names, and in the order, that transformers has them in."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.hub import views
from foredraft.hub.tensors import HEAD, Tensor, narrow

_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(\w+)\.(weight|bias)")
_IN_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_OUTER = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": HEAD,
}
_GPT2_OUTER = {
    "token_embd.weight": "transformer.wte.weight",
    "position_embd.weight": "transformer.wpe.weight",
    "output_norm.weight": "transformer.ln_f.weight",
    "output_norm.bias": "transformer.ln_f.bias",
    "output.weight": HEAD,
}
# A name that ends in "!" is a bare parameter, with no ".weight" after it.
_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks": "self_attn.sinks!",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_shexp": "shared_mlp.gate_proj",
    "ffn_up_shexp": "shared_mlp.up_proj",
    "ffn_down_shexp": "shared_mlp.output_linear",
}
_OWN_NAMES = {
    "gemma2": {"ffn_norm": "pre_feedforward_layernorm"},
    "gemma3": {"ffn_norm": "pre_feedforward_layernorm"},
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gpt2": {
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
}
_ROUTERS = {"gpt-oss": "mlp.router", "granitemoe": "block_sparse_moe.router.layer"}
# In these, the two values that RoPE turns together are neighbours.
_PAIRED = ("granite", "granitemoe", "llama", "mistral3", "smollm3")


def renamed(
    architecture: str, config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """One that is not known keeps its name."""
    gpt2 = architecture == "gpt2"
    outer, stack = (_GPT2_OUTER, "transformer.h") if gpt2 else (_OUTER, "model.layers")
    inner = _LAYER | _expert_names(architecture) | _OWN_NAMES.get(architecture, {})
    for name, tensor in tensors.items() if "attn_qkv" in inner else _unfused(config, tensors):
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = _LessOne.of(tensor, dtype="F32")
        if not (found := _IN_LAYER.fullmatch(name)) or found[2] not in inner:
            if name not in _IN_CONFIG:
                yield outer.get(name, name), tensor
            continue
        layer, part, kind = found.groups()
        if gpt2 and len(tensor.shape) == 2:
            tensor = views.transposed(tensor)
        if architecture in _PAIRED and part in ("attn_q", "attn_k"):
            tensor = _Unpaired.of(tensor, dim=config["head_dim"])
        own = f"{inner[part]}.{kind}".replace("!.weight", "").replace("!.", "_")
        yield f"{stack}.{layer}.{own}", tensor


def _expert_names(architecture: str) -> dict[str, str]:
    router = _ROUTERS.get(architecture, "mlp.gate")
    block, parts = router.split(".")[0], ("gate", "up", "gate_up", "down")
    stacks = {f"ffn_{part}_exps": f"{block}.experts.{part}_proj!" for part in parts}
    return {"ffn_gate_inp": router, **stacks}


def _unfused(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """The converter can put queries, keys and values in one tensor."""
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = queries + config["num_key_value_heads"] * config["head_dim"]
    for name, tensor in tensors.items():
        if ".attn_qkv." not in name or not 0 < queries < keys < tensor.shape[0]:
            yield name, tensor
            continue
        parts = range(queries), range(queries, keys), range(keys, tensor.shape[0])
        for part, rows in zip("qkv", parts, strict=True):
            yield name.replace("qkv", part), views.rows(tensor, rows)


@dataclass(frozen=True)
class _Unpaired(views.View):
    """Each head's even rows, and then its odd ones."""

    dim: int

    def _rows(self, first: int, end: int) -> NDArray[np.uint8]:
        start, stop = first - first % self.dim, end + -end % self.dim
        pairs = self.source.read(start, stop).reshape(-1, self.dim // 2, 2, self.row_bytes)
        return pairs.swapaxes(1, 2).reshape(stop - start, -1)[first - start : end - start]


@dataclass(frozen=True)
class _LessOne(views.View):
    """Gemma's norms multiply by one more than their weights, and GGUF stores that sum."""

    def _rows(self, first: int, end: int) -> NDArray[np.uint8]:
        return narrow(self.source.values(first, end) - 1, self.format)
