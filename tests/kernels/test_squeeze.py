"""bfloat16 weights in 12 bits: no value and no result may change."""

import numpy as np
import pytest
import torch

from stanchion.ops.native.memory import Arena
from stanchion.types.step import Span

ROWS = 50
NO_GROUPS = np.float32([[]]), np.uint8([[]])


def make_matrix(kernels, pool, stored, gated, squeezed):
    shape = len(stored) // (1 + gated), stored.shape[1]
    matrix = kernels.Matrix(kernels.Format.bfloat16, *shape, gated, 0, False)
    memory = np.zeros(matrix.bytes, np.uint8)
    matrix.place(memory)
    matrix.write_rows(pool, 0, stored.view(torch.uint8).numpy(), *NO_GROUPS)
    if squeezed:
        matrix.squeeze()
        memory[matrix.bytes :] = 0xFF
    return matrix


def trained_looking(outputs, inputs):
    """Rows of very different sizes, a few zeros, and a stretch of rows that is half pruned."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(outputs, inputs, generator=generator)
    values *= 2.0 ** torch.randint(-20, 20, (outputs, 1), generator=generator)
    values[torch.rand(outputs, inputs, generator=generator) < 5e-4] = 0
    values[40:44, ::2] = 0
    return values.bfloat16()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("inputs", [260, 8500])
def test_squeezing_changes_no_bit_of_a_product(kernels, gated, inputs):
    stored, pool = trained_looking(330, inputs), kernels.Pool(2)
    plain, squeezed = (make_matrix(kernels, pool, stored, gated, flag) for flag in (False, True))
    assert (squeezed.bytes < 0.82 * plain.bytes) == (kernels.LANES == 16)
    x = np.random.default_rng(0).normal(size=(ROWS, inputs)).astype(np.float32)
    wanted, out = np.empty((2, ROWS, len(stored) // (1 + gated)), np.float32)
    program = kernels.Program(pool, ROWS)
    program.linear(x, plain, None, wanted)
    program.linear(x, squeezed, None, out)
    for rows in [*range(1, 22), ROWS]:
        out[:] = np.nan
        program.run_rows(rows)
        assert (out[:rows] == wanted[:rows]).all()


@pytest.mark.parametrize("inputs", [128, 2048])
def test_every_bfloat16_survives(kernels, inputs):
    """In order, a row of 2,048 spans the 16 exponents that fit. NaNs keep their payloads."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16).reshape(-1, inputs)
    pool, out = kernels.Pool(1), np.empty(bits.shape, np.float32)
    matrix = make_matrix(kernels, pool, bits.view(torch.bfloat16), gated=False, squeezed=True)
    assert (matrix.bytes < 0.77 * bits.nbytes) == (kernels.LANES == 16)
    program = kernels.Program(pool, len(bits))
    program.embed(matrix, out)
    program.run([Span(0, list(range(len(bits))), [], 0)])
    assert (out.view(np.int32) >> 16 == bits.numpy()).all()


@pytest.mark.parametrize("size", [1000, 7 << 20])
def test_memory_that_a_matrix_gives_back_is_handed_out_zeroed(size):
    arena = Arena()
    first = arena.take(size)
    first[:] = 7
    arena.give_back(size - 100)
    second = arena.take(size)
    assert np.shares_memory(first, second) and not second.any()
    assert (first[:100] == 7).all() and arena.allocated == size + 100
