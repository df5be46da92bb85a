"""The quantised formats, against numpy."""

import numpy as np
import pytest
import torch

from stanchion.types.step import Span

ROWS = 15


def make_matrix(kernels, pool, kind, values, scales, zeros, group, round_inputs):
    matrix = kernels.Matrix(kernels.Format[kind], *values.shape, False, group, round_inputs)
    matrix.place(np.zeros(matrix.bytes, np.uint8))
    matrix.write_rows(pool, 0, np.uint8(values), np.float32(scales), np.uint8(zeros))
    return matrix


def multiply(kernels, kind, x, values, *rest):
    pool, out = kernels.Pool(2), np.empty((len(x), len(values)), np.float32)
    program = kernels.Program(pool, len(x))
    program.linear(np.float32(x), make_matrix(kernels, pool, kind, values, *rest), None, out)
    program.run_rows(len(x))
    return out


def round_blocks(x):
    blocks = np.split(x, range(32, x.shape[1], 32), axis=1)
    steps = [np.abs(block).max(axis=1, keepdims=True) / 127 for block in blocks]
    return np.hstack([np.rint(b / step) * step for b, step in zip(blocks, steps, strict=True)])


@pytest.mark.parametrize("kind, top", [("int4", 15), ("int8", 255)])
@pytest.mark.parametrize("round_inputs", [False, True])
@pytest.mark.parametrize("outputs, inputs, group", [(1, 3, 32), (37, 100, 64), (70, 288, 128)])
def test_products_are_right_and_the_same_alone(
    kernels, kind, top, round_inputs, outputs, inputs, group
):
    rng, shape = np.random.default_rng(0), (outputs, -(-inputs // group))
    values, zeros = rng.integers(0, top + 1, (outputs, inputs)), rng.integers(0, top + 1, shape)
    scales = np.float16(rng.normal(size=shape) / top)
    x = np.float32(rng.normal(size=(ROWS, inputs))).astype(float)
    stored = values, scales, zeros, group, round_inputs
    out, owner = multiply(kernels, kind, x, *stored), np.arange(inputs) // group
    weights = (values - zeros[:, owner]) * scales[:, owner].astype(float)
    np.testing.assert_allclose(out, (round_blocks(x) if round_inputs else x) @ weights.T, atol=1e-4)
    for rows in range(1, ROWS):
        assert (multiply(kernels, kind, x[-rows:], *stored) == out[-rows:]).all()


@pytest.mark.parametrize("kind, top", [("int4", 15), ("int8", 255)])
def test_the_largest_products_do_not_saturate_and_nan_is_not_lost(kernels, kind, top):
    x = np.repeat([[127.0], [-127.0], [0.0], [1.0]], 32, axis=1)
    x[3, 7] = np.nan
    values, zeros = np.repeat([[top], [0]], 32, axis=1), [[0], [top]]
    out = multiply(kernels, kind, x, values, [[1], [1]], zeros, 32, True)
    most = 32 * 127 * top
    np.testing.assert_array_equal(out, [[most, -most], [-most, most], [0, 0], [np.nan] * 2])


def test_every_fp8_value_decodes_exactly(kernels):
    bits = np.uint8([[code for code in range(256) if code & 127 != 127]])
    pool, out = kernels.Pool(1), np.empty(bits.shape, np.float32)
    program = kernels.Program(pool, 1)
    program.embed(make_matrix(kernels, pool, "fp8", bits, [[1]], [[0]], 256, True), out)
    program.run([Span(0, [0], [], 0)])
    assert (out == torch.tensor(bits).view(torch.float8_e4m3fn).float().numpy()).all()
