"""Matrices and programs built straight on the core, and their meaning in float64.

Nothing in this folder may import torch: it also runs under the sanitizers.
"""

from functools import cache

import numpy as np
import pytest
from native.blocks import dequantize, quantize

from foredraft import _native
from foredraft._native import Activation, Format

KERNELS = _native.available_kernels()
VECTOR_KERNELS = [name for name in KERNELS if name != "portable"]
QUANTIZED_AT_LOAD = (Format.int8, Format.int5, Format.int4)
BLOCK_FORMATS = [format for format in Format if format.stored_block > 1]
QUANTIZED = (*QUANTIZED_AT_LOAD, *BLOCK_FORMATS, Format.bf16_dot)  # Their inputs are rounded.
CACHE_FORMATS = (Format.f32, Format.f16, Format.int8)

every_kernel_set = pytest.mark.parametrize("kernels", KERNELS)
every_format = pytest.mark.parametrize("format", list(Format), ids=lambda format: format.name)
every_block_format = pytest.mark.parametrize("format", BLOCK_FORMATS, ids=lambda each: each.name)


@cache
def runtime(kernels=KERNELS[0], threads=2):
    return _native.Runtime(kernels, threads)


def agreeing(format):
    """The kernel sets that give a format the same bits. bfloat16 instructions round otherwise."""
    return [name for name in VECTOR_KERNELS if format != Format.bf16_dot or "bf16" not in name]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def whole_blocks(format, inputs):
    """The nearest width, upwards, that the format can hold."""
    return inputs + -inputs % max(format.stored_block, 1)


def stored(values, format):
    """The values as a checkpoint's bytes, and the values that those bytes hold."""
    if format in BLOCK_FORMATS:
        rows = quantize(values, format.name)
        return rows, dequantize(rows, format.name).astype(float)
    if format in (Format.bf16, Format.bf16_dot):
        bits = (values.view(np.uint32) >> 16).astype(np.uint16)
        return bits.view(np.uint8), (bits.astype(np.uint32) << 16).view(np.float32).astype(float)
    narrow = values.astype(np.float16 if format == Format.f16 else np.float32)
    return narrow.view(np.uint8), narrow.astype(float)


def matrix(runtime, format, values, channel_scales=(), source=Format.f32):
    """The matrix, and what it was given. `source` is what a quantized one is made from."""
    source = source if format in QUANTIZED_AT_LOAD else format
    rows, exact = stored(values, source)
    made = _native.Matrix(runtime, format, *values.shape, channel_scales)
    made.fill(0, source, rows)
    return made, exact


def run(runtime, operation, *inputs):
    return _native.evaluate(runtime, operation, [0] * len(inputs[0]), inputs)


def error(found, expected):
    """The size of the difference, relative to that of the expected values."""
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def same_bits(a, b):
    return np.array_equal(a.view(np.uint32), b.view(np.uint32)) and np.isfinite(a).all()


def softmax(x):
    weights = np.exp(x.astype(float) - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attend(
    qkv, heads, kv_heads, scale, angles=None, kv_dtype=float, causal=True, bias=None, sinks=-np.inf
):
    """`kv_dtype` is the type of the KV cache, and `bias` is [head, relative position]."""
    rows = len(qkv)
    x = qkv.astype(float).reshape(rows, heads + 2 * kv_heads, -1)
    if angles is not None:
        cos, sin = np.split(angles.astype(float)[:, None], 2, -1)
        a, b = np.split(x[:, : heads + kv_heads], 2, -1)
        x[:, : heads + kv_heads] = np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
    kept = x[:, heads:].astype(kv_dtype).astype(float).repeat(heads // kv_heads, 1)
    keys, values = np.split(kept, 2, 1)
    scores = np.einsum("qhd,khd->hqk", x[:, :heads], keys)
    if bias is not None:
        reach = bias.shape[1] // 2
        scores += bias[
            :, reach + np.clip(np.arange(rows) - np.arange(rows)[:, None], -reach, reach)
        ]
    scores = np.where(np.tri(rows, dtype=bool) | (not causal), scores * scale, -np.inf)
    sink = np.broadcast_to(np.reshape(sinks, (-1, 1, 1)), (heads, rows, 1))
    weights = softmax(np.concatenate([scores, sink], 2))[..., :-1]
    return np.einsum("hqk,khd->qhd", weights, values).reshape(rows, -1)


VOCABULARY, CONTEXT = 101, 200


def transformer(runtime, format=Format.f32, layers=2, streams=None):
    """A program with no round size. `streams` collects its residual stream, which is tapped."""
    heads, kv_heads, width, inner = 4, 2, whole_blocks(format, 70), whole_blocks(format, 90)
    dim = whole_blocks(format, heads * 18) // heads
    program = _native.Program(runtime, CONTEXT)

    def weights(outputs, inputs):
        return matrix(runtime, format, normal(outputs, inputs) / inputs**0.5)[0]

    def dense(outputs, inputs, *values):
        bias = normal(outputs).tolist()
        return program.add(_native.linear(weights(outputs, inputs), bias, len(values) > 1), values)

    def norm(x, centre):
        return program.add(_native.normalize([1.0] * width, [], 1e-5, centre), [x])

    angles = program.add(_native.rotary_angles([0.5**i for i in range(dim // 2)]), [])
    x = program.add(_native.embed_tokens(weights(VOCABULARY, width)), [])
    x = program.add(_native.add_positions(weights(CONTEXT, width)), [x])
    streams = [] if streams is None else streams
    streams.append(x)
    for _ in range(layers):
        h = dense((heads + 2 * kv_heads) * dim, width, norm(x, False))
        h = program.add(_native.attention(heads, kv_heads, dim, 0.25, dim), [h, angles])
        streams.append(x := dense(width, heads * dim, h, x))
        h = dense(2 * inner, width, norm(x, True))
        h = program.add(_native.activate(Activation.silu, inner, True), [h])
        streams.append(x := dense(width, inner, h, x))
    dense(VOCABULARY, width, norm(x, False))
    for value in streams:
        program.add_tap(value)
    return program


def text(length, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=length).tolist()


def chain(cache, tokens, start=0, outputs=None):
    parents = list(range(-1, len(tokens) - 1))
    return cache, start, parents, tokens, len(tokens) if outputs is None else outputs


def prefill(program, tokens, cache_format=Format.f32):
    return program.forward([chain(program.new_cache(cache_format), tokens)], [])
