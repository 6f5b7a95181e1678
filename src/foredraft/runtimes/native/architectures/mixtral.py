"""Mixtral, and what other mixtures of experts share with it."""

from foredraft import _native
from foredraft.runtimes.native.architectures.llama import Llama
from foredraft.runtimes.native.architectures.mistral import Mistral
from foredraft.runtimes.native.experts import Mixture, Projections, mix_experts, stored_projections
from foredraft.runtimes.native.graph import Value


class WithExperts(Llama):
    router_bias = False

    def mlp(self, x: Value, name: str, plus: Value | None = None) -> Value:
        g, mixture = self.graph, self.mixture()
        # Families and versions of transformers differ in these names.
        blocks = (name, name.removesuffix("mlp") + "block_sparse_moe")
        routers = [(b, f"{b}.{r}") for b in blocks for r in ("gate", "router", "router.layer")]
        stored = (each for each in routers if g.tensors.has(f"{each[1]}.weight"))
        block, router = next(stored, routers[0])
        logits = g.linear(x, {router: mixture.count}, bias=self.router_bias, exact=True)
        projections = self.projections(block, mixture, x.width)
        return mix_experts(g, x, logits, projections, mixture, self.gating(), plus)

    def mixture(self) -> Mixture:
        c = self.config
        return Mixture(c.num_local_experts, c.num_experts_per_tok, c.intermediate_size)

    def projections(self, block: str, mixture: Mixture, width: int) -> Projections:
        return stored_projections(self.graph.tensors, block, mixture, width)

    def gating(self) -> _native.Gating:
        return _native.Gating(self.graph.activation(self.activation()))


class Mixtral(WithExperts, Mistral):
    pass
