import numpy as np
import pytest
from native.parts import (
    KERNELS,
    QUANTIZED,
    VECTOR_KERNELS,
    error,
    every_format,
    every_kernel_set,
    matrix,
    normal,
    run,
    runtime,
    same_bits,
    stored,
)

from foredraft import _native
from foredraft._native import Format

# Rounding normal values to 255 or 16 levels a block leaves about 0.6% or 9%.
TOLERANCE = dict.fromkeys(Format, 2e-6) | {Format.int8: 0.015, Format.int4: 0.12}
SHAPES = [(16, 64), (17, 1), (31, 63), (33, 65), (50, 129), (100, 200), (37, 1101)]


def product(kernels, format, weights, x, **options):
    made, exact = matrix(runtime(kernels), format, weights, **options)
    return run(runtime(kernels), _native.linear(made, [], False), x), x @ exact.T


@every_kernel_set
@every_format
def test_product_matches_float64_at_any_size(kernels, format):
    for outputs, inputs in SHAPES:
        found, expected = product(kernels, format, normal(outputs, inputs), normal(9, inputs))
        assert error(found, expected) < TOLERANCE[format], (outputs, inputs)


@every_kernel_set
@every_format
def test_row_has_the_same_bits_in_a_pass_of_any_size(kernels, format):
    made, exact = matrix(runtime(kernels), format, normal(19, 1100))
    operation = _native.linear(made, [], False)
    x = normal(140, 1100)
    alone = np.vstack([run(runtime(kernels), operation, row[None]) for row in x])
    assert error(alone, x @ exact.T) < TOLERANCE[format]
    for rows in range(1, 141):
        assert same_bits(run(runtime(kernels), operation, x[:rows]), alone[:rows]), rows


@every_kernel_set
@every_format
def test_bias_and_residual_are_added_to_the_product(kernels, format):
    made, _ = matrix(runtime(kernels), format, normal(45, 70))
    x, bias, residual = normal(140, 70), normal(45), normal(140, 45)
    bare = run(runtime(kernels), _native.linear(made, [], False), x)
    found = run(runtime(kernels), _native.linear(made, bias.tolist(), True), x, residual)
    assert same_bits(found, bare + bias + residual)


@pytest.mark.skipif(len(VECTOR_KERNELS) < 2, reason="this CPU runs one vector kernel set")
@every_format
def test_vector_kernel_sets_give_a_product_the_same_bits(format):
    for outputs, inputs in SHAPES:
        weights, x = normal(outputs, inputs), normal(29, inputs)
        first, *others = (product(name, format, weights, x)[0] for name in VECTOR_KERNELS)
        assert all(same_bits(first, other) for other in others), (outputs, inputs)


@every_kernel_set
@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("source", [Format.f16, Format.bf16])
def test_quantizing_depends_on_the_values_and_not_on_their_format(kernels, format, source):
    x, weights = normal(3, 131), stored(normal(40, 131), source)[1].astype(np.float32)
    found, _ = product(kernels, format, weights, x, source=source)
    assert same_bits(found, product(kernels, format, weights, x)[0])


@every_kernel_set
@pytest.mark.parametrize("format", QUANTIZED)
def test_integer_sums_do_not_overflow_at_the_extreme_levels(kernels, format):
    # The Hadamard transform turns a lone value into a block of equal ones.
    spikes = np.zeros((2, 128), np.float32)
    spikes[:, ::64] = [[1], [-1]]
    assert error(*product(kernels, format, spikes, spikes)) < 0.01


@every_kernel_set
@every_format
def test_zeros_give_zeros(kernels, format):
    assert not product(kernels, format, np.zeros((20, 70), np.float32), normal(2, 70))[0].any()
    assert not product(kernels, format, normal(20, 70), np.zeros((2, 70), np.float32))[0].any()


@pytest.mark.parametrize("format", QUANTIZED)
def test_emphasis_lessens_the_error_from_outlying_inputs(format):
    sizes = np.where(np.arange(200) % 64 == 5, 100, 1).astype(np.float32)
    weights, x = normal(64, 200), normal(20, 200) * sizes
    plain = error(*product(KERNELS[0], format, weights, x))
    emphasised = error(*product(KERNELS[0], format, weights, x, emphasis=np.sqrt(sizes).tolist()))
    assert emphasised < plain / 2


@every_format
def test_matrix_can_be_filled_in_pieces_in_any_order(format):
    source = Format.f32 if format in QUANTIZED else format
    weights, x = normal(75, 67), normal(2, 67)
    pieces = _native.Matrix(runtime(), format, 75, 67, [])
    for first in (64, 0, 32):
        pieces.fill(first, source, stored(weights[first : first + 32], source)[0])
    found = run(runtime(), _native.linear(pieces, [], False), x)
    assert same_bits(found, product(KERNELS[0], format, weights, x)[0])


@every_kernel_set
@every_format
def test_embedding_is_the_tokens_row(kernels, format):
    emphasis = (1 + np.abs(normal(131)) / 4).tolist()
    table, exact = matrix(runtime(kernels), format, normal(37, 131), emphasis)
    tokens = [*range(36, -1, -1), 5, 5]
    found = _native.evaluate(runtime(kernels), _native.embed_tokens(table), tokens, [])
    assert error(found, exact[tokens]) <= (TOLERANCE[format] if format in QUANTIZED else 0)


@every_kernel_set
def test_every_float16_value_is_widened_exactly(kernels):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(64, -1)
    table = _native.Matrix(runtime(kernels), Format.f16, *halves.shape, [])
    table.fill(0, Format.f16, halves.view(np.uint8))
    found = _native.evaluate(runtime(kernels), _native.embed_tokens(table), range(64), [])
    np.testing.assert_array_equal(found, halves.astype(np.float32))


@pytest.mark.parametrize(("format", "bits"), [*zip(Format, [32, 16, 16, 8.25, 4.25], strict=True)])
def test_a_weight_takes_the_bits_of_its_format(format, bits):
    assert _native.Matrix.bytes_for(format, 2048, 1024) * 8 == 2048 * 1024 * bits
