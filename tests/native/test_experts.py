import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from native.parts import (
    KERNELS,
    QUANTIZED,
    agreeing,
    error,
    every_format,
    every_kernel_set,
    matrix,
    normal,
    run,
    runtime,
    same_bits,
    softmax,
    whole_blocks,
)

from foredraft import _native
from foredraft._native import Activation, ExpertLayer, Format, Gating, Routing

EXPERTS = 5
SILU = Gating(Activation.silu)


class Mixture:
    """Experts on the core and in float64. The formats are those of gate, up and down."""

    def __init__(self, runtime, formats=(Format.f32,) * 3):
        self.runtime = runtime
        self.width = max(whole_blocks(format, 70) for format in formats[:2])
        inner = whole_blocks(formats[2], 45)
        shapes = [(inner, self.width), (inner, self.width), (self.width, inner)]
        self.layers, self.exact = [], []
        for seed, (format, (outputs, inputs)) in enumerate(zip(formats, shapes, strict=True)):
            rows = EXPERTS * (outputs + -outputs % 32)
            made, weights = matrix(runtime, format, normal(rows, inputs, seed=seed) / inputs**0.5)
            bias = normal(rows, seed=seed) / 4
            self.layers.append(ExpertLayer(made, bias.tolist()))
            own = weights.reshape(EXPERTS, -1, inputs), bias.reshape(EXPERTS, -1)
            self.exact.append([each[:, :outputs] for each in own])

    def __call__(self, x, logits, chosen=2, renormalize=True, gating=SILU, residual=()):
        routing = Routing(EXPERTS, chosen, renormalize)
        operation = _native.mix_experts(*self.layers, routing, gating, bool(residual))
        return run(self.runtime, operation, x, logits, *residual)

    def expected(self, x, logits, chosen=2, renormalize=True, gate=None):
        gates, ups = (x @ weights.mT + bias[:, None] for weights, bias in self.exact[:2])
        hidden = gate(gates, ups) if gate else gates / (1 + np.exp(-gates)) * ups
        outputs = hidden @ self.exact[2][0].mT + self.exact[2][1][:, None]
        ranks = np.argsort(np.argsort(-logits, kind="stable"))
        shares = softmax(logits) * (ranks < chosen)
        shares /= shares.sum(1, keepdims=True) if renormalize else 1
        return np.einsum("te,eto->to", shares, outputs)


@every_format
def test_experts_match_float64_and_give_a_token_the_same_bits_in_any_pass(format):
    mixture = Mixture(runtime(), (format,) * 3)
    x, logits = normal(140, mixture.width), normal(140, EXPERTS)
    logits[:, 0] += 9  # More tokens than one product takes.
    whole = mixture(x, logits)
    tolerance = {Format.int4: 0.25, Format.int5: 0.125}.get(
        format, 0.03 if format in QUANTIZED else 1e-5
    )
    assert error(whole, mixture.expected(x, logits)) < tolerance
    for part in (slice(0, 1), slice(77, 78), slice(3, 5), slice(5, 25)):
        assert same_bits(mixture(x[part], logits[part]), whole[part])
    assert same_bits(Mixture(runtime(threads=3), (format,) * 3)(x[:20], logits[:20]), whole[:20])
    found = [Mixture(runtime(n, 1), (format,) * 3)(x[:20], logits[:20]) for n in agreeing(format)]
    assert all(same_bits(found[0], other) for other in found)


def test_the_three_layers_may_have_different_formats():
    mixture = Mixture(runtime(), (Format.q4_k, Format.bf16, Format.q6_k))
    x, logits = normal(9, mixture.width), normal(9, EXPERTS)
    assert error(mixture(x, logits), mixture.expected(x, logits)) < 0.03


@given(st.sampled_from(KERNELS), st.integers(1, EXPERTS), st.booleans(), st.integers(0, 99))
def test_best_experts_are_chosen_and_the_first_wins_a_tie(kernels, chosen, renormalize, seed):
    mixture = Mixture(runtime(kernels))
    x, logits = normal(6, 70), normal(6, EXPERTS, seed=seed).round()
    found = mixture(x, logits, chosen, renormalize)
    assert error(found, mixture.expected(x, logits, chosen, renormalize)) < 1e-5


@every_kernel_set
def test_clamped_gating_and_a_residual(kernels):
    def gate(gates, ups):
        gates = np.minimum(gates, 0.8)
        return gates / (1 + np.exp(-1.7 * gates)) * (ups.clip(-0.8, 0.8) + 1)

    mixture, x, logits = Mixture(runtime(kernels)), normal(9, 70), normal(9, EXPERTS)
    found = mixture(x, logits, gating=Gating(Activation.silu, 1.7, 0.8), residual=[2 * x])
    assert error(found, mixture.expected(x, logits, gate=gate) + 2 * x) < 1e-5


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_router_logit_that_is_not_finite_spoils_its_own_token_alone(value):
    mixture, logits = Mixture(runtime()), normal(2, EXPERTS)
    logits[0, 3] = value
    assert np.isfinite(mixture(normal(2, 70), logits)).tolist() == [[False] * 70, [True] * 70]


def test_parts_that_do_not_fit_are_refused():
    gate, up, down = Mixture(runtime()).layers
    short = ExpertLayer(matrix(runtime(), Format.f32, normal(EXPERTS * 64, 70))[0], [0.0])
    for layers, experts, chosen, message in [
        ((gate, up, down), EXPERTS, 0, "choose between"),
        ((gate, up, down), EXPERTS, EXPERTS + 1, "choose between"),
        ((gate, up, down), EXPERTS + 1, 2, "do not fit"),
        ((gate, down, up), EXPERTS, 2, "do not fit"),
        ((gate, short, down), EXPERTS, 2, "bias"),
        ((gate, Mixture(runtime(threads=1)).layers[1], down), EXPERTS, 2, "another runtime"),
    ]:
        with pytest.raises(ValueError, match=message):
            _native.mix_experts(*layers, Routing(experts, chosen, True), SILU, False)
