"""Granite, which is Llama with four multipliers, and its mixtures of experts."""

from foredraft.runtimes.native.architectures.llama import Llama
from foredraft.runtimes.native.architectures.mixtral import WithExperts
from foredraft.runtimes.native.graph import Value
from foredraft.runtimes.native.weights import Weights


class Granite(Llama):
    def embed(self, table: Weights) -> Value:
        return self.graph.scale(super().embed(table), self.config.embedding_multiplier)

    def layer(self, x: Value, name: str, angles: Value | None, window: int | None) -> Value:
        g, multiplier = self.graph, self.config.residual_multiplier
        h = self.norm(x, f"{name}.input_layernorm")
        x = g.add(x, g.scale(self.attention(h, f"{name}.self_attn", angles, window), multiplier))
        h = self.mlp(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
        return g.add(x, g.scale(h, multiplier))

    def scoring(self) -> tuple[float, float | None]:
        return self.config.attention_multiplier, None

    def head(self, x: Value, table: Weights) -> Value:
        return super().head(self.graph.scale(x, 1 / self.config.logits_scaling), table)


class GraniteMoe(WithExperts, Granite):
    def mlp(self, x: Value, name: str, plus: Value | None = None) -> Value:
        g, routed = self.graph, super().mlp(x, name, plus)
        if not (inner := getattr(self.config, "shared_intermediate_size", 0)):
            return routed
        shared = name.removesuffix("mlp") + "shared_mlp"
        if g.tensors.has(f"{shared}.gate_proj.weight"):  # GGUF keeps the halves apart.
            h = g.linear(x, {f"{shared}.gate_proj": inner, f"{shared}.up_proj": inner})
        else:
            h = g.linear(x, {f"{shared}.input_linear": 2 * inner})
        h = g.activate(h, self.activation(), gated=True)
        return g.sum(routed, g.linear(h, {f"{shared}.output_linear": x.width}))
