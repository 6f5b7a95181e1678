"""Qwen 2, 2.5 and 3, and the mixtures of experts of Qwen3."""

from foredraft.runtimes.native.architectures.llama import Alternating
from foredraft.runtimes.native.architectures.mixtral import WithExperts
from foredraft.runtimes.native.experts import Mixture
from foredraft.runtimes.native.graph import Value


class Qwen2(Alternating):
    def has_bias(self, name: str) -> bool:
        return name.endswith(".q_proj")  # And so k and v, which share its product.


class Qwen3(Alternating):
    def qkv(self, x: Value, name: str) -> Value:
        return self.normalized_heads(super().qkv(x, name), name)


class Qwen3Moe(WithExperts, Qwen3):
    def window(self, layer: int) -> int | None:
        window: int | None = self.config.sliding_window
        return window

    def mlp(self, x: Value, name: str, plus: Value | None = None) -> Value:
        c, layer = self.config, int(name.split(".")[1])
        if layer in c.mlp_only_layers or not c.num_experts or (layer + 1) % c.decoder_sparse_step:
            return Qwen3.mlp(self, x, name, plus)
        return super().mlp(x, name, plus)

    def mixture(self) -> Mixture:
        c = self.config
        inner = c.moe_intermediate_size
        return Mixture(c.num_experts, c.num_experts_per_tok, inner, bool(c.norm_topk_prob))
