"""GPT-2 and its distillations."""

from foredraft.hub.checkpoint import Checkpoint
from foredraft.runtimes.native.graph import Graph, Value


def describe(checkpoint: Checkpoint) -> Graph:
    c = checkpoint.config
    g = Graph(checkpoint, ["transformer."], c.n_positions)
    width, heads, epsilon = c.n_embd, c.n_head, c.layer_norm_epsilon
    if c.add_cross_attention:
        raise g.unsupported("add_cross_attention", True)

    def dense(x: Value, name: str, outputs: int, plus: Value | None = None) -> Value:
        return g.linear(x, {name: outputs}, bias=True, transposed=True, plus=plus)

    embedding = g.embedding("wte.weight", c.vocab_size, width, c.tie_word_embeddings)
    x = g.add_positions(g.embed(embedding), g.table("wpe.weight", c.n_positions, width))
    g.tap("embedding", x)
    for i in range(c.n_layer):
        scale = (width // heads) ** -0.5 if c.scale_attn_weights else 1.0
        scale /= i + 1 if c.scale_attn_by_inverse_layer_idx else 1
        h = dense(g.layer_norm(x, f"h.{i}.ln_1", epsilon), f"h.{i}.attn.c_attn", 3 * width)
        x = dense(g.attention(h, heads, heads, scale), f"h.{i}.attn.c_proj", width, plus=x)

        h = g.layer_norm(x, f"h.{i}.ln_2", epsilon)
        h = g.activate(dense(h, f"h.{i}.mlp.c_fc", c.n_inner or 4 * width), c.activation_function)
        x = g.tap(f"layers.{i}", dense(h, f"h.{i}.mlp.c_proj", width, plus=x))
    g.head(g.tap("norm", g.layer_norm(x, "ln_f", epsilon)), embedding, c.tie_word_embeddings)
    return g
