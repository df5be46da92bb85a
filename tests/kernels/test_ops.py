"""Single kernels on odd shapes, against numpy in float64."""

import numpy as np
import pytest
import torch

from stanchion.types.step import Span

TYPES = ["float32", "float16", "bfloat16"]


def rounded(values, kind):
    return torch.tensor(values).to(getattr(torch, kind))


def make_matrix(kernels, pool, stored, gated=False):
    kind = kernels.Format[str(stored.dtype).removeprefix("torch.")]
    matrix = kernels.Matrix(kind, len(stored) // (1 + gated), stored.shape[1], gated, 0, False)
    matrix.place(np.zeros(matrix.bytes, np.uint8))
    rows, no_groups = stored.view(torch.uint8).numpy(), (np.float32([[]]), np.uint8([[]]))
    matrix.write_rows(pool, 0, rows[:1], *no_groups)
    matrix.write_rows(pool, 1, rows[1:], *no_groups)
    return matrix


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("outputs, inputs", [(1, 1), (33, 17), (130, 72)])
def test_linear_is_right_and_a_rows_bits_do_not_depend_on_the_others(
    kernels, kind, gated, outputs, inputs
):
    rng, pool = np.random.default_rng(0), kernels.Pool(3)
    stored = rounded(rng.normal(size=(outputs * (1 + gated), inputs)), kind)
    x, bias, residual = (
        rng.normal(size=shape).astype(np.float32)
        for shape in ((30, inputs), len(stored), (30, outputs))
    )
    out = np.empty_like(residual)
    program = kernels.Program(pool, 30)
    matrix = make_matrix(kernels, pool, stored, gated)
    matrix.set_bias(bias)
    program.linear(x, matrix, residual, out)
    program.run_rows(30)
    wanted = x.astype(float) @ stored.double().numpy().T + bias
    if gated:
        gate, up = np.split(wanted, 2, axis=1)
        wanted = gate / (1 + np.exp(-gate)) * up
    np.testing.assert_allclose(out, wanted + residual, rtol=1e-4, atol=1e-4)
    whole = out.copy()
    for rows in range(30):
        out[:] = np.nan
        program.run_rows(rows)
        assert (out[:rows] == whole[:rows]).all() and np.isnan(out[rows:]).all()


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_every_16_bit_value_widens_exactly(kernels, kind):
    stored = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(getattr(torch, kind))
    stored, pool = stored.reshape(2, -1), kernels.Pool(1)
    out = np.empty(stored.shape, np.float32)
    program = kernels.Program(pool, 2)
    program.embed(make_matrix(kernels, pool, stored), out)
    program.run([Span(0, [0, 1], [], 0)])
    np.testing.assert_array_equal(out, stored.float().numpy())


def attention_program(kernels, kind, heads, kv_heads, size, rows, page_size=16):
    """Attention that rotates nothing, over a cache that starts full of NaN."""
    pages = -(-rows // page_size)
    cache = kernels.Cache(kernels.FloatType[kind], pages, page_size, kv_heads, size, size, False)
    cache.place(np.full(cache.bytes, 0xFF, np.uint8))
    qkv = np.zeros((rows, heads + 2 * kv_heads, size), np.float32)
    out = np.empty((rows, heads, size), np.float32)
    rotations = np.zeros((rows, 2, size // 2), np.float32)
    rotations[:, 0] = 1
    program = kernels.Program(kernels.Pool(2), rows)
    scales = np.full(rows, size**-0.5, np.float32)
    positions = kernels.Positions(rotations, scales, False, rows, rows)
    program.attend(
        qkv.reshape(rows, -1), cache, positions, heads, None, None, out.reshape(rows, -1)
    )
    return program, qkv, out, list(reversed(range(pages)))


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(
    "heads, kv_heads, size, page_size",
    [(1, 1, 2, 1), (7, 1, 120, 16), (6, 3, 38, 5), (50, 1, 8, 300)],
)
def test_attention_is_right_and_the_same_row_by_row(
    kernels, kind, heads, kv_heads, size, page_size
):
    rows = 530
    program, qkv, out, pages = attention_program(
        kernels, kind, heads, kv_heads, size, rows, page_size
    )
    qkv[:] = np.random.default_rng(0).normal(size=qkv.shape) * 2
    program.run([Span(0, [0] * rows, pages, 0)])
    q = torch.tensor(qkv[:, :heads]).double()
    k, v = (
        rounded(qkv[:, heads:], kind).double().repeat_interleave(heads // kv_heads, 1).chunk(2, 1)
    )
    wanted = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), is_causal=True
    )
    np.testing.assert_allclose(out, wanted.transpose(0, 1).numpy(), atol=1e-4)
    whole, inputs = out.copy(), qkv.copy()
    for start, count in ((0, 1), (255, 1), (256, 1), (253, 5), (529, 1)):
        qkv[:count] = inputs[start : start + count]
        program.run([Span(start, [0] * count, pages, 0)])
        assert (out[:count] == whole[start : start + count]).all()


def test_a_later_token_that_overflows_does_not_reach_an_earlier_one(kernels):
    program, qkv, out, pages = attention_program(kernels, "float16", 1, 1, 16, rows=4)
    qkv[3] = 1e9
    program.run([Span(0, [0] * 4, pages, 0)])
    assert np.isfinite(out[:3]).all() and not np.isfinite(out[3]).any()


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_the_cache_rounds_to_nearest_even(kernels, kind):
    halves = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16).float().numpy()
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), -np.nextafter(ties, 1e9)])
    values = np.concatenate([values, np.float32([65519, 65520, 1e30])])
    program, qkv, out, pages = attention_program(kernels, kind, 1, 1, len(values), 1, page_size=1)
    qkv[0, 2] = values  # a lone token's output is its value
    program.run([Span(0, [0], pages, 0)])
    np.testing.assert_array_equal(out[0, 0], rounded(values, kind).float().numpy())


@pytest.mark.parametrize(
    "span, problem",
    [
        (Span(0, [0], [2], 0), "outside the cache"),
        (Span(16, [0], [0], 0), "do not cover"),
        (Span(20, [0], [0, 1], 0), "positions"),
        (Span(0, [0] * 21, [0, 1], 0), "more rows"),
    ],
)
def test_a_wrong_step_raises_and_an_empty_one_does_nothing(kernels, span, problem):
    program, *_ = attention_program(kernels, "float16", 1, 1, 8, rows=20)
    program.run([])
    with pytest.raises(ValueError, match=problem):
        program.run([span])
