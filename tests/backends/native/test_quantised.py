"""The quantised formats, against numpy."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stanchion import ops
from stanchion.checkpoint.matrices import MXFP4, NVFP4, Format, Slice
from stanchion.ops import Linear
from tests.backends.native import oracle
from tests.backends.native.rig import Rig, normal

ROWS = 15
TOPS = {"int4": 15, "int8": 255}


def rig_of(kernels, stored, x, round_inputs):
    op = Linear.of({"w": len(stored)}, x.shape[1])
    return Rig(kernels, op, x, given={"w": stored}, round_inputs=round_inputs)


def round_blocks(x, size=32, bounds_pairs=False):
    def peak(block):
        pairs = np.add.reduceat(block, range(0, block.shape[1], 2), axis=1) * bounds_pairs
        return np.abs(np.hstack([block, pairs])).max(axis=1, keepdims=True)

    blocks = np.split(np.float64(x), range(size, x.shape[1], size), axis=1)
    steps = [peak(block) / 127 for block in blocks]
    return np.hstack([np.rint(b / step) * step for b, step in zip(blocks, steps, strict=True)])


def random_integers(kind, outputs, inputs, group):
    rng, shape, top = np.random.default_rng(0), (outputs, -(-inputs // group)), TOPS[kind]
    values, zeros = (np.uint8(rng.integers(0, top + 1, s)) for s in ((outputs, inputs), shape))
    return Slice(Format(kind, group), values, np.float32(np.float16(normal(*shape) / top)), zeros)


@pytest.mark.parametrize("kind", TOPS)
@pytest.mark.parametrize("round_inputs", [False, True])
@pytest.mark.parametrize("outputs, inputs, group", [(1, 3, 32), (37, 100, 64), (1610, 288, 128)])
def test_products_are_right_and_the_same_alone(kernels, kind, round_inputs, outputs, inputs, group):
    stored, x = random_integers(kind, outputs, inputs, group), normal(ROWS, inputs)
    rig = rig_of(kernels, stored, x, round_inputs)
    out, met = rig.run(), round_blocks(x, 32, kind == "int8") if round_inputs else np.float64(x)
    assert_allclose(out, met @ stored.to_float32().T, atol=1e-4)
    for first in range(1, ROWS):
        assert_array_equal(rig.run(rig.span(first, ROWS)), out[first:])


@pytest.mark.parametrize("kind, top", TOPS.items())
def test_the_largest_products_do_not_saturate_and_nan_is_not_lost(kernels, kind, top):
    x = np.tile([[127.0, 127], [-127, -127], [127, 0], [127, -127], [0, 0], [1, 1]], 16)
    x[5, 7] = np.nan
    values, zeros = np.repeat(np.uint8([[top], [0]]), 32, axis=1), np.uint8([[0], [top]])
    stored = Slice(Format(kind, 32), values, np.ones((2, 1), np.float32), zeros)
    # For 8-bit weights a pair sums to 127, so its levels are 63.5 rounded up, which is the limit.
    most, half = 32 * (2 * 64 if kind == "int8" else 127) * top, 16 * 127 * top
    out = rig_of(kernels, stored, x, round_inputs=True).run()
    assert_array_equal(out, np.outer([most, -most, half, 0, 0, np.nan], [1, -1]))


def test_every_fp8_value_decodes_exactly(kernels):
    bits = np.uint8([[code for code in range(256) if code & 127 != 127]])
    table = Slice(Format("fp8", 256), bits, np.float32([[1]]), np.uint8([[0]]))
    rig = Rig(kernels, ops.Embed(Linear.of({"w": 1}, bits.size)), length=1, given={"w": table})
    assert_array_equal(rig.run(), table.to_float32())


@pytest.mark.parametrize("round_inputs", [False, True])
@pytest.mark.parametrize("kind", [*TOPS, NVFP4, MXFP4], ids=str)
def test_a_table_of_many_panels_and_groups_gives_each_of_its_rows(kernels, kind, round_inputs):
    if kind in TOPS:
        table = random_integers(kind, 70, 160, 64)
    else:
        rng, groups = np.random.default_rng(0), (70, 160 // kind.group)
        table = fp4(
            kind, rng.integers(0, 16, (70, 160)), rng.integers(110, 126, groups), np.ones(70)
        )
    embed = ops.Embed(Linear.of({"w": 70}, 160))
    rig = Rig(kernels, embed, length=70, given={"w": table}, round_inputs=round_inputs)
    assert_array_equal(rig.run(rig.span(0, 70, tokens=list(range(70)))), table.to_float32())


@pytest.mark.parametrize("round_inputs", [False, True])
def test_stored_columns_meet_the_inputs_in_their_order(kernels, round_inputs):
    plain, x = random_integers("int4", 37, 100, 32), normal(ROWS, 100)
    order = np.int32(np.random.default_rng(0).permutation(100))
    out = rig_of(kernels, replace(plain, order=order), x, round_inputs).run()
    assert_array_equal(out, rig_of(kernels, plain, x[:, order], round_inputs).run())
    with pytest.raises(ValueError, match="an input for each column"):
        rig_of(kernels, replace(plain, order=order + 1), x, round_inputs)


def fp4(format, codes, scales, factors):
    scales = np.uint8(scales)
    return Slice(format, np.uint8(codes), scales, np.zeros_like(scales), np.float32(factors))


@pytest.mark.parametrize("round_inputs", [False, True])
@pytest.mark.parametrize("format, scales", [(NVFP4, range(60)), (MXFP4, range(120, 128))])
@pytest.mark.parametrize("outputs, groups", [(1, 1), (803, 9)])
def test_fp4_products_are_right_and_the_same_alone(
    kernels, round_inputs, format, scales, outputs, groups
):
    rng, rows, inputs = np.random.default_rng(0), 2 * outputs, groups * format.group
    codes, scales = rng.integers(0, 16, (rows, inputs)), rng.choice(scales, (rows, groups))
    op, x = Linear.of({"w": rows}, inputs, bias=True, gated=True), normal(ROWS, inputs)
    given = {"w": fp4(format, codes, scales, normal(rows) / 20)}
    rig = Rig(kernels, op, x, given=given, round_inputs=round_inputs)
    out, met = rig.run(), round_blocks(x, 16) if round_inputs else x
    assert_allclose(out, oracle.linear(op, rig.source, met), atol=1e-4)
    for first in range(1, ROWS):
        assert_array_equal(rig.run(rig.span(first, ROWS)), out[first:])


@pytest.mark.parametrize("round_inputs", [False, True])
@pytest.mark.parametrize("format, scales", [(NVFP4, range(127)), (MXFP4, range(1, 240))])
def test_every_fp4_code_and_scale_is_exact_against_the_largest_inputs(
    kernels, round_inputs, format, scales
):
    codes, scales = (grid.reshape(-1, 1) for grid in np.meshgrid(range(16), scales))
    stored = fp4(format, codes.repeat(format.group, 1), scales, np.ones(len(codes)))
    x = np.repeat([[127.0], [-127.0]], format.group, axis=1)
    assert_array_equal(rig_of(kernels, stored, x, round_inputs).run(), x @ stored.to_float32().T)


@pytest.mark.parametrize("format, bits", [(NVFP4, 4.5), (MXFP4, 4.25)])
def test_fp4_stays_compressed(kernels, format, bits):
    stored = fp4(format, np.zeros((64, 2880)), np.ones((64, 2880 // format.group)), np.ones(64))
    assert rig_of(kernels, stored, normal(1, 2880), True).weights.bytes == 64 * 2880 * bits / 8
