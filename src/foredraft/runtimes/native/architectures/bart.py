"""BART, and Whisper, which has the same layers with pre-norm."""

from collections.abc import Callable

from foredraft.hub.checkpoint import Checkpoint
from foredraft.runtimes.native.graph import EncoderDecoder, Graph, Value
from foredraft.runtimes.native.weights import Weights

_EPSILON = 1e-5


class Bart:
    key_bias = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.width: int = self.config.d_model

    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> EncoderDecoder:
        model, c = cls(checkpoint), checkpoint.config
        encoder = model.encoder()
        cross_kv = model.graph(encoder[-1].context)
        encoded = cross_kv.features(model.width)
        for i in range(c.decoder_layers):
            kv = model.project(cross_kv, encoded, f"decoder.layers.{i}.encoder_attn", "kv")
            cross_kv.write_cross_kv(kv, c.decoder_attention_heads)
        settings = c.encoder_attention_heads, c.activation_function, c.scale_embedding
        return EncoderDecoder(encoder, settings, cross_kv, model.decoder())

    def graph(self, context: int) -> Graph:
        return Graph(self.checkpoint, ["model."], context)

    def encoder(self) -> list[Graph]:
        g = self.graph(self.config.max_position_embeddings)
        self.layers(g, self.embed(g, "encoder", self.table(g, "encoder")), "encoder")
        return [g]

    def decoder(self) -> Graph:
        g = self.graph(self.config.max_position_embeddings)
        table = self.table(g, "decoder")
        x = self.layers(g, self.embed(g, "decoder", table), "decoder")
        g.head(g.tap("norm", x), table, self.config.tie_word_embeddings, bias="final_logits_bias")
        return g

    def table(self, g: Graph, side: str) -> Weights:
        names = [f"{each}.embed_tokens.weight" for each in (side, "decoder", "encoder")]
        name = g.tensors.first_of(names[0], "shared.weight", *names[1:]) or "shared.weight"
        return g.embedding(name, self.config.vocab_size, self.width, tied=True)

    def embed(self, g: Graph, side: str, table: Weights) -> Value:
        x = g.embed(table)
        x = g.scale(x, self.width**0.5) if self.config.scale_embedding else x
        positions = g.table(f"{side}.embed_positions.weight", g.context + 2, self.width)
        x = g.add_positions(x, positions, offset=2)
        return g.layer_norm(x, f"{side}.layernorm_embedding", _EPSILON)

    def layers(self, g: Graph, x: Value, side: str) -> Value:
        g.tap("embedding", x)
        for index in range(getattr(self.config, f"{side}_layers")):
            x = g.tap(f"layers.{index}", self.layer(g, x, side, index))
        return x

    def layer(self, g: Graph, x: Value, side: str, index: int) -> Value:
        c, name = self.config, f"{side}.layers.{index}"
        heads, inner = getattr(c, f"{side}_attention_heads"), getattr(c, f"{side}_ffn_dim")
        scale = (self.width // heads) ** -0.5

        def self_attention(h: Value) -> Value:
            qkv = self.project(g, h, f"{name}.self_attn", "qkv")
            return g.attention(qkv, heads, heads, scale, causal=side == "decoder")

        def cross_attention(h: Value) -> Value:
            q = self.project(g, h, f"{name}.encoder_attn", "q")
            return g.cross_attention(q, heads, scale, index)

        def mlp(h: Value) -> Value:
            return g.activate(g.linear(h, {f"{name}.fc1": inner}, bias=True), c.activation_function)

        x = self.sublayer(g, x, self_attention, f"{name}.self_attn.out_proj", f"{name}.self_attn")
        if side == "decoder":
            x = self.sublayer(
                g, x, cross_attention, f"{name}.encoder_attn.out_proj", f"{name}.encoder_attn"
            )
        return self.sublayer(g, x, mlp, f"{name}.fc2", f"{name}.final")

    def sublayer(
        self, g: Graph, x: Value, body: Callable[[Value], Value], out: str, norm: str
    ) -> Value:
        x = g.linear(body(x), {out: self.width}, bias=True, plus=x)
        return g.layer_norm(x, f"{norm}_layer_norm", _EPSILON)

    def project(self, g: Graph, x: Value, name: str, parts: str) -> Value:
        layers = {f"{name}.{part}_proj": self.width for part in parts}
        return g.linear(x, layers, bias=True, unbiased=None if self.key_bias else f"{name}.k_proj")


class Whisper(Bart):
    key_bias = False

    def encoder(self) -> list[Graph]:
        positions = self.config.max_source_positions
        stem, g = self.graph(2 * positions), self.graph(positions)
        x = stem.convolve_features(
            "encoder.conv1", self.config.num_mel_bins, self.width, 3, stride=1
        )
        stem.activate(x, "gelu")
        x = g.activate(
            g.convolve_features("encoder.conv2", self.width, self.width, 3, stride=2), "gelu"
        )
        x = g.add_positions(x, g.table("encoder.embed_positions.weight", positions, self.width))
        g.layer_norm(self.layers(g, x, "encoder"), "encoder.layer_norm", _EPSILON)
        return [stem, g]

    def decoder(self) -> Graph:
        c = self.config
        g = self.graph(c.max_target_positions)
        name = g.tensors.first_of("decoder.embed_tokens.weight", "proj_out.weight")
        table = g.table(name or "decoder.embed_tokens.weight", c.vocab_size, self.width)
        positions = g.table("decoder.embed_positions.weight", g.context, self.width)
        x = self.layers(g, g.add_positions(g.embed(table), positions), "decoder")
        head = table if c.tie_word_embeddings else g.table("proj_out.weight", c.vocab_size, x.width)
        g.head(g.tap("norm", g.layer_norm(x, "decoder.layer_norm", _EPSILON)), head, tied=True)
        return g

    def sublayer(
        self, g: Graph, x: Value, body: Callable[[Value], Value], out: str, norm: str
    ) -> Value:
        h = body(g.layer_norm(x, f"{norm}_layer_norm", _EPSILON))
        return g.linear(h, {out: self.width}, bias=True, plus=x)
