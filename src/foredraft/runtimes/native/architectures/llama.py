"""Llama 1 to 3, SmolLM2 and their kin."""

from foredraft.hub.checkpoint import Checkpoint
from foredraft.runtimes.native.graph import Graph
from foredraft.runtimes.native.rope import rotary_angles


def describe(checkpoint: Checkpoint) -> Graph:
    c = checkpoint.config
    g = Graph(checkpoint, "model.", c.max_position_embeddings)
    width, inner, dim = c.hidden_size, c.intermediate_size, c.head_dim
    heads, kv_heads = c.num_attention_heads, c.num_key_value_heads

    angles = rotary_angles(g, c.rope_parameters, dim)
    embedding = g.embedding("embed_tokens.weight", c.vocab_size, width, c.tie_word_embeddings)
    x = g.embed(embedding)
    for layer in (f"layers.{i}" for i in range(c.num_hidden_layers)):
        h = g.rms_norm(x, f"{layer}.input_layernorm", c.rms_norm_eps)
        qkv = {
            f"{layer}.self_attn.q_proj": heads * dim,
            f"{layer}.self_attn.k_proj": kv_heads * dim,
            f"{layer}.self_attn.v_proj": kv_heads * dim,
        }
        h = g.linear(h, qkv, bias=c.attention_bias)
        h = g.attention(h, heads, kv_heads, dim**-0.5, angles)
        x = g.linear(h, {f"{layer}.self_attn.o_proj": width}, bias=c.attention_bias, plus=x)

        h = g.rms_norm(x, f"{layer}.post_attention_layernorm", c.rms_norm_eps)
        gate_and_up = {f"{layer}.mlp.gate_proj": inner, f"{layer}.mlp.up_proj": inner}
        h = g.activate(g.linear(h, gate_and_up, bias=c.mlp_bias), c.hidden_act, gated=True)
        x = g.linear(h, {f"{layer}.mlp.down_proj": width}, bias=c.mlp_bias, plus=x)
    g.head(g.rms_norm(x, "norm", c.rms_norm_eps), embedding, c.tie_word_embeddings)
    return g
