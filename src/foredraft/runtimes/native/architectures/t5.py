"""T5, and its version 1.1, on which Flan-T5 is built."""

import math

import numpy as np

from foredraft.hub.checkpoint import Checkpoint
from foredraft.runtimes.native.graph import EncoderDecoder, Graph, Value
from foredraft.runtimes.native.weights import Weights

_CONTEXT = 2048  # Positions are relative, so this only bounds an output that would not end.
_MAX_DISTANCE = 1 << 16


def describe(checkpoint: Checkpoint) -> EncoderDecoder:
    c = checkpoint.config
    heads, inner, epsilon = c.num_heads, c.num_heads * c.d_kv, c.layer_norm_epsilon
    buckets, max_distance = c.relative_attention_num_buckets, c.relative_attention_max_distance
    encoder, cross_kv = (Graph(checkpoint, [], checkpoint.source_limit) for _ in range(2))
    decoder = Graph(checkpoint, [], _CONTEXT)
    if not buckets // 2 < max_distance <= _MAX_DISTANCE:
        raise decoder.unsupported("relative_attention_max_distance", max_distance)

    def embedding(g: Graph, side: str) -> Weights:
        name = g.tensors.first_of("shared.weight", f"{side}.embed_tokens.weight") or "shared.weight"
        return g.embedding(name, c.vocab_size, c.d_model, tied=True)

    def stack(g: Graph, side: str, layers: int) -> Value:
        causal = side == "decoder"
        table = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        bias = table, buckets, _buckets(buckets, max_distance, causal)
        x = g.tap("embedding", g.embed(embedding(g, side)))
        for i in range(layers):
            name = f"{side}.block.{i}.layer.0"
            h = g.rms_norm(x, f"{name}.layer_norm", epsilon)
            h = g.linear(h, {f"{name}.SelfAttention.{part}": inner for part in "qkv"})
            h = g.attention(h, heads, heads, 1, causal=causal, bias=bias)
            x = g.linear(h, {f"{name}.SelfAttention.o": c.d_model}, plus=x)
            if causal:
                name = f"{side}.block.{i}.layer.1"
                h = g.rms_norm(x, f"{name}.layer_norm", epsilon)
                h = g.linear(h, {f"{name}.EncDecAttention.q": inner})
                h = g.cross_attention(h, heads, 1, i)
                x = g.linear(h, {f"{name}.EncDecAttention.o": c.d_model}, plus=x)
            name = f"{side}.block.{i}.layer.{1 + causal}"
            h = g.rms_norm(x, f"{name}.layer_norm", epsilon)
            ups = ("wi_0", "wi_1") if c.is_gated_act else ("wi",)
            h = g.linear(h, {f"{name}.DenseReluDense.{up}": c.d_ff for up in ups})
            h = g.activate(h, c.dense_act_fn, gated=c.is_gated_act)
            x = g.linear(h, {f"{name}.DenseReluDense.wo": c.d_model}, plus=x)
            g.tap(f"layers.{i}", x)
        return g.tap("norm", g.rms_norm(x, f"{side}.final_layer_norm", epsilon))

    stack(encoder, "encoder", c.num_layers)
    encoded = cross_kv.features(c.d_model)
    for i in range(c.num_decoder_layers):
        name = f"decoder.block.{i}.layer.1.EncDecAttention"
        cross_kv.write_cross_kv(
            cross_kv.linear(encoded, {f"{name}.{part}": inner for part in "kv"}), heads
        )
    x = stack(decoder, "decoder", c.num_decoder_layers)
    if c.scale_decoder_outputs:
        x = decoder.scale(x, c.d_model**-0.5)
    decoder.head(x, embedding(decoder, "decoder"), tied=True)
    return EncoderDecoder(
        [encoder], (heads, epsilon, max_distance, c.dense_act_fn), cross_kv, decoder
    )


def _buckets(count: int, max_distance: int, causal: bool) -> list[int]:
    """For each position from `max_distance` before a query's to `max_distance` after it.

    Near distances have a bucket each, and far ones share by their logarithm. It is taken in
    float32, as in transformers, since rounding decides some edges.
    """
    offsets = np.arange(-max_distance, max_distance + 1)
    count = count if causal else count // 2
    distances, exact = np.abs(offsets), count // 2
    ratios = np.maximum(distances, 1).astype(np.float32) / np.float32(exact)
    logarithms = np.log(ratios.astype(np.float64)).astype(np.float32)
    far = exact + (
        logarithms / np.float32(math.log(max_distance / exact)) * (count - exact)
    ).astype(int)
    found = np.where(distances < exact, distances, np.minimum(far, count - 1))
    return list(np.where(offsets > 0, 0 if causal else found + count, found).tolist())
