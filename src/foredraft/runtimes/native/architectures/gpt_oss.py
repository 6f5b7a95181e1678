"""gpt-oss: attention sinks, and experts with biases and a clamped activation, mostly in MXFP4."""

from foredraft import _native
from foredraft.hub import views
from foredraft.runtimes.native.architectures.llama import Alternating
from foredraft.runtimes.native.architectures.mixtral import WithExperts
from foredraft.runtimes.native.experts import Mixture, Projection, Projections, parts

_BLOCK = 32  # Values of MXFP4 that share an exponent.


class GptOss(WithExperts, Alternating):
    router_bias = True
    has_sinks = True

    def projections(self, block: str, mixture: Mixture, width: int) -> Projections:
        tensors, count, inner = self.graph.tensors, mixture.count, mixture.inner
        separate = tensors.has(f"{block}.experts.gate_proj")  # As in GGUF.

        def projection(kind: str, outputs: int, inputs: int) -> Projection:
            name = f"{block}.experts.{kind}_proj"
            if separate:
                weights = parts(tensors.require(name, count, outputs, inputs))
            elif self.checkpoint.quantization:
                shape = count, outputs, inputs // _BLOCK
                pairs = tensors.packed(f"{name}_blocks", *shape, _BLOCK // 2)
                exponents = tensors.packed(f"{name}_scales", *shape)
                whole = count, outputs, inputs
                weights = parts(views.Mxfp4.of(pairs, whole, "MXFP4", exponents=exponents))
            else:
                stack = tensors.require(name, count, inputs, outputs)
                weights = list(map(views.transposed, parts(stack)))
            return Projection(weights, parts(tensors.require(f"{name}_bias", count, outputs)))

        down = projection("down", width, inner)
        if separate:
            return projection("gate", inner, width), projection("up", inner, width), down
        fused = projection("gate_up", 2 * inner, width)
        return fused.rows(range(0, 2 * inner, 2)), fused.rows(range(1, 2 * inner, 2)), down

    def gating(self) -> _native.Gating:
        c = self.config
        slope, limit = getattr(c, "swiglu_alpha", 1.702), getattr(c, "swiglu_limit", 7.0)
        return _native.Gating(_native.Activation.silu, slope, limit)
