"""What an encoder-decoder adds to the core: features, unmasked attention and cross-attention."""

import gc

import numpy as np
import pytest
from native.parts import (
    attend,
    chain,
    error,
    every_kernel_set,
    matrix,
    normal,
    run,
    runtime,
    same_bits,
    softmax,
)

from foredraft import _native
from foredraft._native import Format

HEADS, DIM = 3, 18
WIDTH = HEADS * DIM


def on_features(own, width, *operations):
    """A program that gives its input features to each of the operations."""
    program = _native.Program(own, 200)
    rows = program.add(_native.read_features(width), [])
    for operation in operations:
        program.add(operation, [rows])
    return program


def forward(program, cache, rows):
    return program.forward([chain(cache, [0] * len(rows))], [], features=rows)


def cross_kv_of(own, keys_and_values, format=Format.f32):
    projection = on_features(own, 2 * WIDTH, _native.write_cross_kv(HEADS, DIM))
    forward(projection, cross_kv := projection.new_cache(format), keys_and_values)
    return cross_kv


def decoder(own, layer=0, heads=HEADS):
    return on_features(own, WIDTH, _native.cross_attention(heads, WIDTH // heads, 0.25, layer))


def attached(program, cross_kv, slots):
    cache = program.new_cache(Format.f32)
    cache.attach_cross_kv(cross_kv, slots)
    return cache


def cross_attend(queries, keys_and_values):
    keys, values = np.split(keys_and_values.astype(float).reshape(-1, 2 * HEADS, DIM), 2, 1)
    weights = softmax(np.einsum("qhd,khd->hqk", queries.reshape(-1, HEADS, DIM), keys) * 0.25)
    return np.einsum("hqk,khd->qhd", weights, values).reshape(-1, WIDTH)


@every_kernel_set
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("reach", [0, 1, 20])
def test_attention_with_a_relative_bias_matches_float64(kernels, causal, reach):
    bias = normal(HEADS, 2 * reach + 1)
    operation = _native.attention(HEADS, HEADS, DIM, 0.25, 0, 0, 0, causal, bias.ravel().tolist())
    for rows in (1, 7, 65, 140):
        qkv = normal(rows, 3 * WIDTH)
        expected = attend(qkv, HEADS, HEADS, 0.25, causal=causal, bias=bias)
        assert error(run(runtime(kernels), operation, qkv), expected) < 2e-6, rows


def test_layers_of_an_encoder_reuse_one_layer_of_the_kv_cache():
    one, three = (
        on_features(
            runtime(), 3 * WIDTH, *[_native.attention(HEADS, HEADS, DIM, 1, 0, 0, 0, False)] * n
        )
        for n in (1, 3)
    )
    assert one.new_cache(Format.f32).page_bytes == three.new_cache(Format.f32).page_bytes > 0
    with pytest.raises(ValueError, match="whole chain"):
        three.forward([(three.new_cache(Format.f32), 0, [-1, -1], [0, 0], 2)], [], normal(2, 162))


@every_kernel_set
@pytest.mark.parametrize("kv_dtype", [np.float32, np.float16])
@pytest.mark.parametrize("slots", [1, 17, 64, 131])
def test_cross_attention_sees_the_attached_slots_with_the_same_bits_in_any_pass(
    kernels, kv_dtype, slots
):
    own, source, queries = runtime(kernels), normal(140, 2 * WIDTH), normal(70, WIDTH)
    cross_kv = cross_kv_of(own, source, Format.f32 if kv_dtype is np.float32 else Format.f16)
    program = decoder(own)
    cache = attached(program, cross_kv, slots)
    found = forward(program, cache, queries)
    assert error(found, cross_attend(queries, source[:slots].astype(kv_dtype))) < 2e-6
    for rows in (1, 2, 3, 7, 13):
        assert same_bits(forward(program, cache, queries[:rows]), found[:rows]), rows


def test_each_segment_of_a_pass_reads_its_own_source_which_stays_alive():
    program, queries = decoder(runtime()), normal(4, WIDTH)
    sources = [normal(rows, 2 * WIDTH) for rows in (5, 70)]
    caches = [attached(program, cross_kv_of(runtime(), each), len(each)) for each in sources]
    caches[1] = caches[1].prefix(0)
    gc.collect()
    found = program.forward([chain(cache, [0, 0]) for cache in caches], [], features=queries)
    expected = np.vstack(
        [cross_attend(queries[:2], sources[0]), cross_attend(queries[2:], sources[1])]
    )
    assert error(found, expected) < 2e-6


def test_attaching_refuses_what_could_not_be_read():
    program, cross_kv = decoder(runtime()), cross_kv_of(runtime(), normal(5, 2 * WIDTH))
    cache = attached(program, cross_kv, 5)
    for slots in (-1, 0, _native.PAGE_SLOTS + 1):
        with pytest.raises(ValueError, match="slots"):
            cache.attach_cross_kv(cross_kv, slots)
    foreign = cross_kv_of(runtime(threads=1), normal(5, 2 * WIDTH))
    for holder, source in [(cross_kv, cross_kv), (cross_kv, cache), (cache, foreign)]:
        with pytest.raises(ValueError, match="another cache of the same runtime"):
            holder.attach_cross_kv(source, 1)


@pytest.mark.parametrize("fault", ["no source", "layer", "heads", "released"])
def test_cross_attention_refuses_a_source_that_does_not_fit(fault):
    program = decoder(runtime(), layer=int(fault == "layer"), heads=2 if fault == "heads" else 3)
    cross_kv, cache = cross_kv_of(runtime(), normal(70, 2 * WIDTH)), program.new_cache(Format.f32)
    if fault != "no source":
        cache.attach_cross_kv(cross_kv, 70)
    if fault == "released":
        cross_kv.release_after(3)
    with pytest.raises(ValueError, match="no cross-attention KV that fits"):
        forward(program, cache, normal(1, WIDTH))


@pytest.mark.parametrize("rows", [None, normal(1, 4), normal(3, 4), normal(2, 5)])
def test_features_must_have_a_vector_for_each_token(rows):
    program = on_features(runtime(), 4)
    with pytest.raises(ValueError, match="features do not fit"):
        program.forward([chain(program.new_cache(Format.f32), [0, 0])], [], features=rows)


def encoder(own):
    program = _native.Program(own, 999)
    x = program.add(_native.read_features(WIDTH), [])
    x = program.add(_native.add_positions(matrix(own, Format.f32, normal(999, WIDTH))[0]), [x])
    for format in (Format.bf16, Format.int8):
        weights = matrix(own, format, normal(3 * WIDTH, WIDTH) / 8)[0]
        h = program.add(_native.linear(weights, [], False), [x])
        bias = normal(HEADS, 41).ravel().tolist()
        h = program.add(_native.attention(HEADS, HEADS, DIM, 0.25, 0, 0, 0, False, bias), [h])
        x = program.add(_native.add(WIDTH), [x, h])
    return program


@pytest.mark.parametrize("length", [1, 264, 265, 600])
def test_a_pass_that_pauses_gives_the_bits_of_one_that_does_not(length):
    program, rows = encoder(runtime()), normal(length, WIDTH)
    expected = forward(program, program.new_cache(Format.f32), rows)
    paused = _native.EncoderPass(program, program.new_cache(Format.f32), [0] * length, rows.copy())
    slices = 1
    while not paused.advance(0):
        forward(program, program.new_cache(Format.f32), rows[:9] + 1)
        slices += 1
    assert slices == 10 * -(-length // 264)
    assert same_bits(paused.result(), expected)


def test_a_paused_pass_checks_what_python_does_meanwhile():
    program, rows = encoder(runtime()), normal(300, WIDTH)
    with pytest.raises(ValueError, match="do not fit"):
        _native.EncoderPass(program, program.new_cache(Format.f32), [0] * 301, rows)
    paused = _native.EncoderPass(program, cache := program.new_cache(Format.f32), [0] * 300, rows)
    with pytest.raises(ValueError, match="not finished"):
        paused.result()
    cache.release_after(0)
    with pytest.raises(ValueError, match="changed during a pass"):
        paused.advance(1)
