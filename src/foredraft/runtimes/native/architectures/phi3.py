"""Phi-3 and Phi-4. Their projections are stored fused, and RoPE may cover only part of a head."""

from collections.abc import Mapping
from typing import Any

from foredraft.runtimes.native.architectures.mistral import Mistral
from foredraft.runtimes.native.graph import Value
from foredraft.runtimes.native.rope import rotary_angles


class Phi3(Mistral):
    def rotation(self, rope: Mapping[str, Any]) -> Value:
        return rotary_angles(self.graph, rope, int(self.dim * rope.get("partial_rotary_factor", 1)))

    def qkv(self, x: Value, name: str) -> Value:
        return self.linear(x, {f"{name}.qkv_proj": (self.heads + 2 * self.kv_heads) * self.dim})

    def gate_and_up(self, x: Value, name: str) -> Value:
        return self.linear(x, {f"{name}.gate_up_proj": 2 * self.config.intermediate_size})
