"""A GGUF's settings as a config of transformers.

What a file does not state is what llama.cpp takes for that architecture.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from foredraft.hub.gguf.settings import Settings
from foredraft.hub.tensors import Tensor

Config = dict[str, Any]
Tensors = Mapping[str, Tensor]  # By their names in the file.


def config_of(architecture: str, s: Settings, tensors: Tensors) -> Config:
    layers = s.require("block_count", int)
    if not 0 < layers <= len(tensors):
        raise ValueError(f"it has {len(tensors)} tensors for {layers} layers")
    if "token_embd.weight" not in tensors:
        raise ValueError("it lacks token_embd.weight")
    common = {
        "model_type": architecture,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    return common | CONFIGS[architecture](s, tensors)


def _gpt2(s: Settings, tensors: Tensors) -> Config:
    return {
        "n_positions": s.require("context_length", int),
        "n_embd": s.require("embedding_length", int),
        "n_inner": s.require("feed_forward_length", int),
        "n_layer": s.require("block_count", int),
        "n_head": s.require("attention.head_count", int),
        "layer_norm_epsilon": s.require("attention.layer_norm_epsilon", float),
    }


def _decoder(s: Settings, tensors: Tensors) -> Config:
    width, heads = s.require("embedding_length", int), s.require("attention.head_count", int)
    dim = s.get("attention.key_length", width // heads)
    if dim <= 0 or dim % 2:
        raise ValueError(f"its attention heads have {dim} values, and RoPE needs pairs of them")
    config: Config = {
        "max_position_embeddings": s.require("context_length", int),
        "hidden_size": width,
        "intermediate_size": s.require("feed_forward_length", int),
        "num_hidden_layers": s.require("block_count", int),
        "num_attention_heads": heads,
        "num_key_value_heads": s.get("attention.head_count_kv", heads),
        "head_dim": dim,
        "rms_norm_eps": s.require("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(s, tensors, dim),
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "sliding_window": None,
    }
    if experts := s.get("expert_count", 0):
        config["num_local_experts"] = experts
        config["num_experts_per_tok"] = s.require("expert_used_count", int)
    return config


def _rope(s: Settings, tensors: Tensors, dim: int) -> Config:
    rope: Config = {"rope_type": "default", "rope_theta": s.get("rope.freq_base", 10000.0)}
    if (rotated := s.get("rope.dimension_count", dim)) != dim:
        rope["partial_rotary_factor"] = math.nextafter(rotated / dim, 1)  # It is rounded down.
    kind = s.get("rope.scaling.type", "linear")
    factor = s.get("rope.scaling.factor", s.get("rope.scale_linear", 0.0))
    trained = s.get("rope.scaling.original_context_length", s.require("context_length", int))
    if "rope_factors_long.weight" in tensors:
        rope |= {"rope_type": "longrope", "original_max_position_embeddings": trained}
        rope["factor"] = s.require("context_length", int) / trained
        rope["attention_factor"] = s.find("rope.scaling.attn_factor", float)
        for length in ("long", "short"):
            rope[f"{length}_factor"] = factors(tensors[f"rope_factors_{length}.weight"])
    elif factor and kind != "none":
        rope |= {"rope_type": kind, "factor": factor}
    if rope["rope_type"] == "yarn":
        rope["original_max_position_embeddings"] = trained
        stated = {
            "beta_fast": s.find("rope.scaling.yarn_beta_fast", float),
            "beta_slow": s.find("rope.scaling.yarn_beta_slow", float),
            "attention_factor": s.find("rope.scaling.yarn_attn_factor", float),
            "truncate": s.find("rope.scaling.yarn_truncate", bool),
        }
        rope |= {key: value for key, value in stated.items() if value is not None}
        if multiplier := s.get("rope.scaling.yarn_log_multiplier", 0.0):
            rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return rope


def factors(tensor: Tensor) -> list[float]:
    """One for each of RoPE's frequencies."""
    if len(tensor.shape) > 1 or tensor.shape[0] > 1 << 16:
        raise ValueError(f"its RoPE factors have the shape {list(tensor.shape)}")
    return list(tensor.values().ravel().tolist())


def _alternating(s: Settings, period: int, window: int = 0) -> Config:
    """The last layer of each `period` has no sliding window, unless the file lists them."""
    key, window = "attention.sliding_window_pattern", s.get("attention.sliding_window", window)
    if s.is_list(key):
        sliding = s.require(key, list)
    else:
        period, layers = s.get(key, period), range(s.require("block_count", int))
        sliding = [not period or (layer + 1) % period for layer in layers]
    kinds = ["sliding_attention" if each and window else "full_attention" for each in sliding]
    return {"sliding_window": window or s.require("context_length", int), "layer_types": kinds}


def _unscaled_in_windows(s: Settings, config: Config, theta: float) -> Config:
    unscaled = {"rope_type": "default", "rope_theta": s.get("rope.freq_base_swa", theta)}
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": unscaled}
    return config | {"rope_parameters": ropes}


def _llama(s: Settings, tensors: Tensors) -> Config:
    mixture = {"model_type": "mixtral"} if s.get("expert_count", 0) else {}
    return _decoder(s, tensors) | mixture


def _mistral3(s: Settings, tensors: Tensors) -> Config:
    config: Config = _decoder(s, tensors) | {"model_type": "ministral3"}
    if slope := s.get("attention.temperature_scale", 0.0):
        config["rope_parameters"]["llama_4_scaling_beta"] = slope
    return config


def _smollm3(s: Settings, tensors: Tensors) -> Config:
    rotated = s.find("attention.rope_pattern", list)
    return _decoder(s, tensors) | ({"no_rope_layers": list(map(int, rotated))} if rotated else {})


def _qwen3_moe(s: Settings, tensors: Tensors) -> Config:
    inner = s.require("expert_feed_forward_length", int)
    own = {"model_type": "qwen3_moe", "moe_intermediate_size": inner, "norm_topk_prob": True}
    return _decoder(s, tensors) | own


def _phi3(s: Settings, tensors: Tensors) -> Config:
    config: Config = _decoder(s, tensors) | {
        "sliding_window": s.get("attention.sliding_window", 0) or None
    }
    trained = s.get("rope.scaling.original_context_length", config["max_position_embeddings"])
    return config | {"original_max_position_embeddings": trained}


def _gemma_scalar(config: Config, largest: int) -> Config:
    """Only the `largest` of a generation, known by its layers, scales scores by another size."""
    usual = config["num_hidden_layers"] != largest
    size = config["head_dim"] if usual else config["hidden_size"] // config["num_attention_heads"]
    return config | {"query_pre_attn_scalar": size}


def _gemma2(s: Settings, tensors: Tensors) -> Config:
    caps = {
        "attn_logit_softcapping": s.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": s.get("final_logit_softcapping", 30.0),
    }
    return _gemma_scalar(_decoder(s, tensors), 46) | _alternating(s, 2, 4096) | caps


def _gemma3(s: Settings, tensors: Tensors) -> Config:
    config: Config = _gemma_scalar(_decoder(s, tensors), 62) | _alternating(s, 6)
    config["final_logit_softcapping"] = s.get("final_logit_softcapping", 0.0) or None
    return _unscaled_in_windows(s, config, 10000.0) | {"model_type": "gemma3_text"}


def _olmo(s: Settings, tensors: Tensors) -> Config:
    config: Config = _decoder(s, tensors)
    if not s.get("attention.sliding_window", 0):
        return config
    config |= _alternating(s, 4) | {"model_type": "olmo3"}
    return _unscaled_in_windows(s, config, config["rope_parameters"]["rope_theta"])


def _granite(s: Settings, tensors: Tensors) -> Config:
    config: Config = _decoder(s, tensors) | {
        "embedding_multiplier": s.get("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": s.get("residual_scale", 0.0) or 1.0,
        "logits_scaling": s.require("logit_scale", float),
    }
    config["attention_multiplier"] = s.get("attention.scale", 0.0) or config["head_dim"] ** -0.5
    if not s.get("rope.scaling.finetuned", True):  # How a Granite says that it has no RoPE.
        config["rope_parameters"]["partial_rotary_factor"] = 0.0
    if not s.get("expert_count", 0):
        return config | {"model_type": "granite"}
    if shared := s.get("expert_shared_feed_forward_length", 0):
        return config | {"model_type": "granitemoeshared", "shared_intermediate_size": shared}
    return config | {"model_type": "granitemoe"}


def _gpt_oss(s: Settings, tensors: Tensors) -> Config:
    config: Config = _decoder(s, tensors) | _alternating(s, 2) | {"model_type": "gpt_oss"}
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)
    return config | {"intermediate_size": s.require("expert_feed_forward_length", int)}


# By `general.architecture`.
CONFIGS: dict[str, Callable[[Settings, Tensors], Config]] = {
    "gemma": _decoder,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitemoe": _granite,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo,
    "phi3": _phi3,
    "qwen2": _decoder,
    "qwen3": _decoder,
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
}
