"""Qwen 2, 2.5 and 3."""

from foredraft.runtimes.native.architectures.llama import Alternating
from foredraft.runtimes.native.graph import Value


class Qwen2(Alternating):
    def has_bias(self, name: str) -> bool:
        return name.endswith(".q_proj")  # And so k and v, which share its product.


class Qwen3(Alternating):
    def qkv(self, x: Value, name: str) -> Value:
        return self.normalized_heads(super().qkv(x, name), name)
