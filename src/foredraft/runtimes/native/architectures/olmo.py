"""OLMo 2 and 3. A norm follows each sublayer, and others cover all queries and all keys."""

from foredraft.runtimes.native.architectures.llama import Alternating, Llama
from foredraft.runtimes.native.graph import Value


class Olmo2(Llama):
    def layer(self, x: Value, name: str, angles: Value | None, window: int | None) -> Value:
        h = self.attention(x, f"{name}.self_attn", angles, window)
        x = self.graph.add(x, self.norm(h, f"{name}.post_attention_layernorm"))
        h = self.mlp(x, f"{name}.mlp")
        return self.graph.add(x, self.norm(h, f"{name}.post_feedforward_layernorm"))

    def qkv(self, x: Value, name: str) -> Value:
        g, epsilon = self.graph, self.config.rms_norm_eps
        queries, keys = self.heads * self.dim, self.kv_heads * self.dim
        qkv = g.head_norm(super().qkv(x, name), {f"{name}.q_norm": 1}, queries, epsilon)
        return g.head_norm(qkv, {f"{name}.k_norm": 1}, keys, epsilon, first=queries)


class Olmo3(Olmo2, Alternating):
    pass
