"""Rotary position frequencies, in float32 as transformers has them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from foredraft.runtimes.native.graph import Graph, Value

_WIDEST_HEAD = 4096  # The core's limit. Here no tensor has vouched for the width yet.


@np.errstate(divide="raise", invalid="raise", over="raise")
def rotary_angles(graph: Graph, rope: Mapping[str, Any], dim: int) -> Value:
    if dim > _WIDEST_HEAD:
        raise graph.unsupported("head_dim", dim)
    if rope.get("partial_rotary_factor", 1) != 1:
        raise graph.unsupported("partial_rotary_factor", rope["partial_rotary_factor"])
    exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    frequencies = 1 / (float(rope["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
    match rope.get("rope_type", "default"):
        case "default" | "dynamic":  # Dynamic scaling starts only beyond the context.
            pass
        case "linear":
            frequencies /= rope["factor"]
        case "llama3":
            # Slow rotations are stretched by the factor, fast ones kept, those between blended.
            turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
            frequencies = (1 - kept) * frequencies / rope["factor"] + kept * frequencies
        case other:
            raise graph.unsupported("rope_type", other)
    return graph.rotary_angles(frequencies.tolist())
