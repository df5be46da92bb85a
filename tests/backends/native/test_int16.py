"""Products of 16-bit integers: as near as float16, never overflowing, and the same everywhere."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stanchion import ops
from stanchion.backends import host
from stanchion.backends.native import kernels as builds
from stanchion.checkpoint.matrices import Slice
from stanchion.ops import DualChunk, Linear
from tests.backends.native import oracle
from tests.backends.native.rig import Rig, normal
from tests.backends.native.test_attention import CUTS, attention, random_qkv, rope


def best_build():
    return builds._import(builds.instruction_sets()[0])


def stored_as(kind, weights):
    weights = np.float32(weights)
    bits = (weights.view(np.uint32) >> 16).astype(np.uint16)
    return Slice.of_floats(bits if kind == "bfloat16" else weights.astype(kind))


def product(kernels, x, stored, **options):
    op = Linear.of({"w": len(stored)}, x.shape[1])
    return Rig(kernels, op, x, given={"w": stored}, int16=True, **options).run()


def error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("kind", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("rows, inputs", [(1, 1), (3, 37), (16, 260), (300, 70), (70, 8500)])
def test_a_product_is_as_near_as_one_of_float16s(kernels, kind, rows, inputs):
    x, stored = normal(rows, inputs), stored_as(kind, normal(40, inputs, seed=1))
    weights, got = stored.to_float32().astype(float), product(kernels, x, stored)
    assert 0 < error(got, x @ weights.T) < 2.5e-4  # float16 inputs alone give 2e-4
    assert_array_equal(product(best_build(), x[-1:], stored, threads=1), got[-1:])


def test_few_rows_in_stripes_of_several_panels_give_the_same_bits(kernels):
    op, stored = Linear.of({"w": 1610}, 300), stored_as("float16", normal(1610, 300, seed=1))
    rig = Rig(kernels, op, normal(14, 300), given={"w": stored}, int16=True)
    wanted = rig.run()
    for rows in range(1, 8):
        assert_array_equal(rig.run(rig.span(0, rows)), wanted[:rows])


@pytest.mark.parametrize("inputs", [1, 255, 256, 1000])
@pytest.mark.parametrize("weight", [1, -1, 255 / 128])
def test_the_largest_sums_do_not_overflow(kernels, inputs, weight):
    """Parallel vectors reach the bound, whether they are level or have one value each."""
    rows = np.float32([np.ones(inputs), np.eye(inputs)[0], np.abs(normal(inputs))])
    stored = stored_as("bfloat16", weight * rows)
    wanted = rows @ stored.to_float32().astype(float).T
    assert_allclose(product(kernels, rows, stored), wanted, rtol=5e-4, atol=5e-4)


def test_rows_and_outputs_of_any_size_keep_their_precision(kernels):
    sizes = 2.0 ** np.arange(-30, 30, 3)[:, None]
    x, weights = np.float32(normal(20, 300) * sizes), normal(20, 300, seed=1) * sizes
    stored = stored_as("bfloat16", weights)
    wanted, unit = x @ stored.to_float32().astype(float).T, sizes * sizes.T
    assert error(product(kernels, x, stored) / unit, wanted / unit) < 2.5e-4


def test_an_outlier_costs_precision_in_its_own_block_alone(kernels):
    x, weights = normal(4, 768), normal(40, 768, seed=1)
    x[:, 0], weights[:, :256] = 1e6, 0
    stored = stored_as("float32", weights)
    assert error(product(kernels, x, stored), x.astype(float) @ weights.T) < 2.5e-4


@pytest.mark.parametrize("rows", [5, 50])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_spoils_its_own_row_or_output(kernels, bad, rows):
    x, weights = normal(rows, 300), normal(40, 300, seed=1)
    x[-1, 290], x[2], weights[7, 3], weights[8] = bad, 0, bad, 0
    got = product(kernels, x, stored_as("bfloat16", weights))
    spoilt = np.add.outer(np.arange(rows) == rows - 1, np.arange(40) == 7)
    assert_array_equal(~np.isfinite(got), spoilt)
    assert not got[2, 8:].any() and not got[:-1, 8].any()


@pytest.mark.parametrize("inputs", [260, 8500])
def test_squeezing_changes_no_bit(kernels, inputs):
    stored = stored_as("bfloat16", normal(70, inputs, seed=1) ** 3)
    op, x = Linear.of({"w": 70}, inputs), normal(50, inputs)
    squeezed, plain = (
        Rig(kernels, op, x, given={"w": each}, int16=True)
        for each in (stored, stored_as("float32", stored.to_float32()))
    )
    assert (squeezed.weights.bytes < 0.77 * plain.weights.bytes) == (kernels.LANES >= 8)
    wanted = plain.run()
    for rows in [*range(1, 27), 50]:
        assert_array_equal(squeezed.run(squeezed.span(0, rows)), wanted[:rows])


@pytest.mark.parametrize("inputs", [3, 258, 581, 4400])
@pytest.mark.parametrize("outliers", [1, 2, 3])
@pytest.mark.parametrize("kind", ["bfloat16", "float16"])
def test_the_largest_levels_keep_their_bits_in_a_tall_product(kernels, inputs, outliers, kind):
    """Winograd's products add such levels to the largest weights, which overflows 16 bits."""
    draw, x = np.random.default_rng(0), normal(200, inputs)
    for row, first in itertools.product(x, range(0, inputs, 256)):
        block = row[first : first + 256]
        block[draw.integers(len(block), size=outliers)] = draw.choice([-1e3, 1e3], outliers)
    largest = draw.choice([-255, 255, 1], (40, inputs), p=[0.015, 0.015, 0.97])
    op, stored = Linear.of({"w": 40}, inputs), stored_as(kind, largest)
    rig = Rig(kernels, op, x, given={"w": stored}, int16=True)
    whole = rig.run()
    assert error(whole, x.astype(float) @ largest.T) < 1e-3
    for rows in 5, 16:
        assert_array_equal(rig.run_in_pieces(*range(rows, 200, rows)), whole)


@pytest.mark.parametrize("cache", [1, np.inf])
def test_weights_that_outgrow_the_cache_are_marked_and_keep_their_bits(kernels, cache, monkeypatch):
    x, stored = normal(20, 300), stored_as("bfloat16", normal(40, 300, seed=1))
    wanted, op = product(kernels, x, stored), Linear.of({"w": 40}, 300)
    monkeypatch.setattr(host, "last_level_cache", lambda: cache)
    rig = Rig(kernels, op, x, given={"w": stored}, int16=True)
    assert rig.weights.linears[op].outgrows_cache == (cache == 1)
    assert_array_equal(rig.run(), wanted)


@pytest.mark.parametrize("rows", [1, 5, 50])
@pytest.mark.parametrize("weight, inputs", [(1.0, 256), (255.0, 16)])
def test_squeezed_outputs_at_their_bounds_leave_each_other_alone(kernels, rows, weight, inputs):
    """The first case has the largest sum, and the second the largest level."""
    signs = np.random.default_rng(0).choice([-1, 1], (64, 1))
    weights = np.full((64, inputs), weight, np.float32) * signs.astype(np.float32)
    got = product(kernels, np.ones((rows, inputs), np.float32), stored_as("bfloat16", weights))
    assert_allclose(got, np.tile(weight * inputs * signs.T, (rows, 1)), rtol=1e-3)


def test_a_table_keeps_every_bfloat16_within_six_powers_of_two_of_its_largest(kernels):
    bits = np.arange(0x3C80, 0x4000, dtype=np.uint16)
    table = np.zeros((2 * len(bits), 9), np.uint16)
    table[:, 8] = 0x3FFF
    table[np.arange(len(table)), np.arange(len(table)) // 3 % 8] = [*bits, *bits | 0x8000]
    stored, op = Slice.of_floats(table), ops.Embed(Linear.of({"w": len(table)}, 9))
    rig = Rig(kernels, op, length=len(table), given={"w": stored}, int16=True)
    got = rig.run(rig.span(0, len(table), tokens=list(range(len(table)))))
    assert_array_equal(got, stored.to_float32())


ATTENTIONS = [
    (attention(6, 2, 64, rope(32)), 16),
    (attention(7, 1, 72, rope(3), window=38), 5),
    (attention(2, 2, 7, rope(2), sinks=ops.Vector.of("sinks", 2)), 37),
    (attention(4, 2, 16, rope(8), dual_chunk=DualChunk(101, 130, 0)), 16),
    (attention(1, 1, 6, window=7), 1),
]


@pytest.mark.parametrize("op, page_size", ATTENTIONS)
def test_attention_is_near_and_the_same_everywhere(kernels, op, page_size):
    qkv = random_qkv(op)
    rig = Rig(kernels, op, qkv, page_size=page_size, cache_type="int16")
    # The oracle has no chunks. In floats they are checked against a whole model's reference.
    wanted = Rig(kernels, op, qkv).run() if op.dual_chunk else oracle.attention(op, rig.source, qkv)
    whole = rig.run()
    assert 1e-5 < error(whole, wanted) < 1e-3
    assert_allclose(whole, wanted, atol=2e-3)
    assert_array_equal(rig.run_in_pieces(*CUTS), whole)
    assert_array_equal(rig.run_in_pieces(*range(1, len(qkv))), whole)
    assert_array_equal(Rig(best_build(), op, qkv, threads=1, cache_type="int16").run(), whole)
    assert len(rig.pages.read(0, 0)) == rig.groups[0].page_bytes


@pytest.mark.parametrize("seed", range(12))
def test_attention_of_any_shape_ignores_cuts_pages_and_stale_entries(kernels, seed):
    draw = random.Random(seed)
    size, length = draw.choice([2, 3, 8, 17, 33]), draw.randint(200, 300)
    options = draw.choice([{}, {"joins": True}, {"dual_chunk": DualChunk(67, 90, 0)}])
    window = draw.choice([None, 1, 2, 39, 255])
    op = attention(draw.choice([2, 6]), 2, size, rope(1), window=window, **options)
    qkv, page_size = random_qkv(op, length), draw.choice([1, 2, 3, 15, 17, 48, 257])
    pieces = list(itertools.pairwise([0, *sorted(draw.sample(range(1, length), 9)), length]))
    joined = [(draw.randrange(start, end), end) for start, end in pieces]

    plain = Rig(best_build(), op, qkv, cache_type="int16", threads=1)
    whole = plain.run(replace(plain.span(0, length), joined=joined))
    rig = Rig(kernels, op, qkv, cache_type="int16", page_size=page_size)
    for memory in rig.pages.memory:
        memory[:] = np.frombuffer(draw.randbytes(len(memory)), np.uint8)
    spans = (replace(rig.span(*a), joined=[b]) for a, b in zip(pieces, joined, strict=True))
    assert np.isfinite(whole).all()
    assert_array_equal(np.vstack([rig.run(span) for span in spans]), whole)


@pytest.mark.parametrize("query_scale", [0.1, 1, 2])
def test_attention_keeps_its_precision_however_far_it_spreads(kernels, query_scale):
    op = attention(1, 1, 64, rope(8))
    qkv = random_qkv(op, 512)
    qkv[:, :64] *= query_scale
    rig = Rig(kernels, op, qkv, cache_type="int16")
    wanted = oracle.attention(op, rig.source, qkv)
    assert error(rig.run()[256:], wanted[256:]) < 5e-4  # a bfloat16 cache gives 1.5e-3 or more


@pytest.mark.parametrize("value", [1, -1, 8175 / 8192])  # the last has a scale that is not rounded
def test_even_attention_on_equal_values_does_not_overflow(kernels, value):
    op, qkv = attention(1, 1, 8), np.full((600, 24), value, np.float32)
    assert_allclose(Rig(kernels, op, qkv, cache_type="int16").run(), value, rtol=6e-4)


@pytest.mark.parametrize("column", [8, 16])
def test_a_nan_reaches_only_the_rows_that_see_it(kernels, column):
    op = attention(1, 1, 8, window=20)
    clean = random_qkv(op)
    qkv = clean.copy()
    qkv[101, column] = np.nan
    wanted, got = (Rig(kernels, op, each, cache_type="int16").run() for each in (clean, qkv))
    wanted[101:121] = np.nan
    assert_array_equal(got, wanted)
