import numpy as np
import pytest
from native.blocks import SCALES, dequantize
from native.parts import (
    BLOCK_FORMATS,
    KERNELS,
    QUANTIZED_AT_LOAD,
    VECTOR_KERNELS,
    agreeing,
    error,
    every_block_format,
    every_format,
    every_kernel_set,
    matrix,
    normal,
    run,
    runtime,
    same_bits,
    stored,
    whole_blocks,
)

from foredraft import _native
from foredraft._native import Format

# Rounding normal values to 255, 32 or 16 levels a block leaves about 0.6%, 4.5% or 9%. The weights
# of GGUF's types are exact, so only their inputs are rounded.
TOLERANCE = dict.fromkeys(Format, 2e-6) | {Format.int8: 0.015, Format.int5: 0.06, Format.int4: 0.12}
TOLERANCE |= dict.fromkeys(BLOCK_FORMATS, 0.01) | {Format.bf16_dot: 0.004}
SHAPES = [(16, 64), (17, 1), (31, 63), (33, 65), (50, 129), (100, 200), (37, 1101)]


def rows_for(format, count, inputs):
    return normal(count, whole_blocks(format, inputs))


def product(kernels, format, weights, x, **options):
    made, exact = matrix(runtime(kernels), format, weights, **options)
    return run(runtime(kernels), _native.linear(made, [], False), x), x @ exact.T


@every_kernel_set
@every_format
def test_product_matches_float64_at_any_size(kernels, format):
    for outputs, inputs in SHAPES:
        found, expected = product(
            kernels, format, rows_for(format, outputs, inputs), rows_for(format, 9, inputs)
        )
        assert error(found, expected) < TOLERANCE[format], (outputs, inputs)


@every_kernel_set
@every_format
def test_token_has_the_same_bits_in_a_pass_of_any_size(kernels, format):
    made, exact = matrix(runtime(kernels), format, rows_for(format, 19, 1100))
    operation = _native.linear(made, [], False)
    x = rows_for(format, 140, 1100)
    alone = np.vstack([run(runtime(kernels), operation, row[None]) for row in x])
    assert error(alone, x @ exact.T) < TOLERANCE[format]
    # The block formats share the code that divides a pass, so one of them tries every size.
    few = format in BLOCK_FORMATS and format != Format.q4_1
    for rows in [*range(1, 21), 133] if few else range(1, 141):
        assert same_bits(run(runtime(kernels), operation, x[:rows]), alone[:rows]), rows


@every_kernel_set
def test_bfloat16_product_rounds_its_inputs_to_nearest_even(kernels):
    x = normal(13, 333)
    x.view(np.uint32)[:, ::2] &= 0xFFFF8000  # Half of these are ties.
    fraction, exponent = np.frexp(x.astype(float))
    rounded = np.ldexp(np.rint(fraction * 256), exponent - 8)
    made, exact = matrix(runtime(kernels), Format.bf16_dot, normal(37, 333))
    found = run(runtime(kernels), _native.linear(made, [], False), x)
    assert error(found, rounded @ exact.T) < 1e-5 < error(found, x @ exact.T)


@every_kernel_set
@every_format
def test_bias_and_residual_are_added_to_the_product(kernels, format):
    made, _ = matrix(runtime(kernels), format, rows_for(format, 45, 70))
    x, bias, residual = rows_for(format, 140, 70), normal(45), normal(140, 45)
    bare = run(runtime(kernels), _native.linear(made, [], False), x)
    found = run(runtime(kernels), _native.linear(made, bias.tolist(), True), x, residual)
    assert same_bits(found, bare + bias + residual)


@pytest.mark.skipif(len(VECTOR_KERNELS) < 2, reason="this CPU runs one vector kernel set")
@every_format
def test_vector_kernel_sets_give_a_product_the_same_bits(format):
    for outputs, inputs in SHAPES:
        weights, x = rows_for(format, outputs, inputs), rows_for(format, 29, inputs)
        first, *others = (product(name, format, weights, x)[0] for name in agreeing(format))
        assert all(same_bits(first, other) for other in others), (outputs, inputs)


@every_kernel_set
@pytest.mark.parametrize("format", QUANTIZED_AT_LOAD)
@pytest.mark.parametrize("source", [Format.f16, Format.bf16, Format.q4_1])
def test_quantizing_depends_on_the_values_and_not_on_their_format(kernels, format, source):
    x, weights = rows_for(source, 3, 131), rows_for(source, 40, 131)
    found, _ = product(kernels, format, weights, x, source=source)
    exact = stored(weights, source)[1].astype(np.float32)
    assert same_bits(found, product(kernels, format, exact, x)[0])


@every_kernel_set
@pytest.mark.parametrize("format", QUANTIZED_AT_LOAD)
def test_integer_sums_do_not_overflow_at_the_extreme_levels(kernels, format):
    # The Hadamard transform turns a lone value into a block of equal ones.
    spikes = np.zeros((2, 128), np.float32)
    spikes[:, ::64] = [[1], [-1]]
    assert error(*product(kernels, format, spikes, spikes)) < 0.01


@every_kernel_set
@every_format
def test_zeros_give_zeros(kernels, format):
    weights, x = rows_for(format, 20, 70), rows_for(format, 2, 70)
    assert not product(kernels, format, np.zeros_like(weights), x)[0].any()
    assert not product(kernels, format, weights, np.zeros_like(x))[0].any()


@pytest.mark.parametrize("format", QUANTIZED_AT_LOAD)
def test_channel_scales_lessen_the_error_from_outlier_channels(format):
    sizes = np.where(np.arange(200) % 64 == 5, 100, 1).astype(np.float32)
    weights, x = normal(64, 200), normal(20, 200) * sizes
    plain = error(*product(KERNELS[0], format, weights, x))
    scaled = error(*product(KERNELS[0], format, weights, x, channel_scales=np.sqrt(sizes).tolist()))
    assert scaled < plain / 2


@every_format
def test_matrix_can_be_filled_in_pieces_in_any_order(format):
    source = Format.f32 if format in QUANTIZED_AT_LOAD else format
    weights, x = rows_for(format, 75, 67), rows_for(format, 2, 67)
    pieces = _native.Matrix(runtime(), format, *weights.shape, [])
    for first in (64, 0, 32):
        pieces.fill(first, source, stored(weights[first : first + 32], source)[0])
    found = run(runtime(), _native.linear(pieces, [], False), x)
    assert same_bits(found, product(KERNELS[0], format, weights, x)[0])


@every_kernel_set
@every_format
def test_embedding_is_the_tokens_row(kernels, format):
    weights = rows_for(format, 37, 131)
    channel_scales = (1 + np.abs(normal(weights.shape[1])) / 4).tolist()
    table, exact = matrix(runtime(kernels), format, weights, channel_scales)
    tokens = [*range(36, -1, -1), 5, 5]
    found = _native.evaluate(runtime(kernels), _native.embed_tokens(table), tokens, [])
    assert error(found, exact[tokens]) <= (TOLERANCE[format] if format in QUANTIZED_AT_LOAD else 0)


@every_kernel_set
def test_every_float16_value_is_widened_exactly(kernels):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(64, -1)
    table = _native.Matrix(runtime(kernels), Format.f16, *halves.shape, [])
    table.fill(0, Format.f16, halves.view(np.uint8))
    found = _native.evaluate(runtime(kernels), _native.embed_tokens(table), range(64), [])
    np.testing.assert_array_equal(found, halves.astype(np.float32))


def holding(kernels, format, rows):
    with np.errstate(invalid="ignore", over="ignore"):  # Some scales are not finite.
        exact = dequantize(rows, format.name)
    made = _native.Matrix(runtime(kernels), format, *exact.shape, [])
    made.fill(0, format, rows)
    return made, exact


@every_kernel_set
@every_block_format
def test_any_block_is_dequantized_as_the_gguf_package_does(kernels, format):
    size = (37, 1024 // format.stored_block * format.stored_block_bytes)
    rows = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    table, expected = holding(kernels, format, rows)
    found = _native.evaluate(runtime(kernels), _native.embed_tokens(table), range(37), [])
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(_native.widen(format, rows, 1024), expected)


@every_kernel_set
@every_block_format
def test_sums_of_a_block_do_not_overflow_at_any_level(kernels, format):
    # A block of one byte repeated has the lowest or highest level throughout, or levels between.
    size = 256 // format.stored_block * format.stored_block_bytes
    rows = np.arange(256, dtype=np.uint8)[:, None].repeat(size, 1)
    blocks = rows.reshape(256, -1, format.stored_block_bytes)
    halves = SCALES.get(format.name, [0, 2] if format.name.endswith("_1") else [0])
    for offset in halves:
        blocks[..., offset : offset + 2] = 0x3C
    if format == Format.mxfp4:
        blocks[..., 0], blocks[..., 1] = 127, blocks[..., 2]
    made, exact = holding(kernels, format, rows)
    x = np.float32([[1] * 256, [-1] * 256])
    for tokens in (x, x[:1]):
        found = run(runtime(kernels), _native.linear(made, [], False), tokens)
        slack = 1e-5 * np.abs(exact).sum(1).max()
        np.testing.assert_allclose(found, tokens @ exact.T.astype(float), atol=slack)


@every_kernel_set
@every_format
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_rounding_hides_no_input_that_is_not_finite(kernels, format, value):
    made, _ = matrix(runtime(kernels), format, rows_for(format, 20, 70))
    x = rows_for(format, 2, 70)
    x[0, 37] = value
    found = run(runtime(kernels), _native.linear(made, [], False), x)
    assert np.isfinite(found).tolist() == [[False] * 20, [True] * 20]


@pytest.mark.parametrize("format", [Format.f32, Format.f16, Format.bf16])
def test_stored_rows_are_widened_exactly(format):
    rows, exact = stored(rows_for(format, 37, 131), format)
    np.testing.assert_array_equal(_native.widen(format, rows, exact.shape[1]), exact)


@every_format
def test_a_weight_takes_the_bits_of_its_format(format):
    if format in QUANTIZED_AT_LOAD:
        size = 2048 * 1024 * {Format.int8: 8.25, Format.int5: 5.25, Format.int4: 4.25}[format] / 8
    else:
        size = 2048 * stored(normal(1, 1024), format)[0].size
    assert _native.Matrix.bytes_for(format, 2048, 1024) == size
