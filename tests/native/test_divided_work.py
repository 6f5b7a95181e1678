"""Long texts and wide tokens give the same bits however they are divided among threads."""

import numpy as np
import pytest
from native.parts import (
    CACHE_FORMATS,
    KERNELS,
    VECTOR_KERNELS,
    attend,
    error,
    every_kernel_set,
    matrix,
    normal,
    run,
    runtime,
    same_bits,
)

from foredraft import _native
from foredraft._native import Activation, Format

HEADS, DIM, LENGTH = 4, 72, 420
QKV = normal(LENGTH, (HEADS + 2) * DIM)
BIAS, SINKS = normal(HEADS, 301), normal(HEADS)
OPTIONS = {
    "plain": {},
    "window": {"window": 150, "cap": 3.0},
    "bias": {"bias": BIAS.ravel().tolist(), "sinks": SINKS.tolist()},
}


def attention(kernels=KERNELS[0], threads=1, **options):
    """With `threads`, a runtime that divides its work for that many."""
    own = _native.Runtime(kernels, min(threads, 3))
    own.record(threads if threads > 3 else 0)
    program = _native.Program(own, 1000)
    program.add(_native.read_features(QKV.shape[1]), [])
    program.add(_native.attention(HEADS, 1, DIM, 0.2, 0, **options), [0])
    return program, own


def forward(program, slots, start, parents, rows):
    return program.forward([(slots, start, parents, [0] * len(rows), len(rows))], [], rows)


def extend(program, slots, start, end):
    return forward(program, slots, start, list(range(-1, end - start - 1)), QKV[start:end])


def whole(program, cache_format=Format.f32):
    return extend(program, program.new_cache(cache_format), 0, LENGTH)


@every_kernel_set
@pytest.mark.parametrize("causal", [True, False])
def test_merged_chunks_are_the_softmax_over_the_whole_text(kernels, causal):
    found = whole(attention(kernels, causal=causal, **OPTIONS["bias"])[0])
    assert error(found, attend(QKV, HEADS, 1, 0.2, causal=causal, bias=BIAS, sinks=SINKS)) < 1e-5


def test_window_that_spans_chunks_sees_only_its_positions():
    found = whole(attention(window=150)[0])
    for end in 150, 151, 277, 278, 279, LENGTH:
        assert error(found[end - 1], attend(QKV[end - 150 : end], HEADS, 1, 0.2)[-1]) < 1e-5


@pytest.mark.parametrize("cache_format", CACHE_FORMATS)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_token_has_the_same_bits_in_any_pass_and_any_division(cache_format, options):
    expected = whole(attention(**options)[0], cache_format)
    for kernels, threads in zip(VECTOR_KERNELS * 3 or KERNELS * 3, [3, 16, 64] * 9, strict=False):
        program, _ = attention(kernels, threads, **options)
        slots, start = program.new_cache(cache_format), 0
        for end in 120, 127, 128, 129, 250, 277, 278, 279, 370:
            assert same_bits(extend(program, slots, start, end), expected[start:end])
            start = end
        for start, depth in (370, 20), (250, 10), (100, 170):
            # Each token of the text follows a wrong sibling, so its slot is not its position.
            parents = [node // 2 * 2 - 1 for node in range(2 * depth)]
            rows = QKV[start : start + depth].repeat(2, 0)
            rows[::2] *= -1
            found = forward(program, slots, start, parents, rows)
            assert same_bits(found[1::2], expected[start : start + depth])


def test_one_token_with_one_kv_head_is_divided_among_many_threads():
    program, own = attention(threads=16)
    slots = program.new_cache(Format.f16)
    extend(program, slots, 0, LENGTH - 1)
    own.record(16)
    extend(program, slots, LENGTH - 1, LENGTH)
    assert max(map(len, own.record(0))) - 1 >= 4


@pytest.mark.parametrize("format", [Format.f32, Format.int4, Format.q4_k])
def test_wide_token_has_the_same_bits_when_it_is_cut_into_parts(format):
    width, own = 8448, runtime(threads=3)
    scales = np.linspace(0.5, 2, width).tolist()
    weights, exact = matrix(own, format, normal(16, width), scales)
    x, gates = normal(40, width), normal(40, 2 * width)
    product = _native.linear(weights, [], False)
    assert error(run(own, product, x), x @ exact.T) < 0.2
    for operation, rows in [
        (product, x),
        (_native.activate(Activation.silu, width, True), gates),
        (_native.soft_cap(width, 2), x),
    ]:
        assert same_bits(run(own, operation, rows[:1]), run(own, operation, rows)[:1])
