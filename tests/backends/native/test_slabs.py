"""Wide matrices, whose sums pause between slabs of inputs. A lone row's sums never pause."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stanchion.checkpoint.matrices import NVFP4, Format, Slice, whole_row
from stanchion.ops import Linear
from tests.backends.native import oracle
from tests.backends.native.rig import Rig, normal
from tests.backends.native.test_int16 import error, stored_as
from tests.backends.native.test_quantised import fp4, random_integers

INPUTS = 8272  # over twice the widest slab, and the last one ends within a group


def weights_in(kind, rows):
    if kind in ("int8", "int4"):
        return random_integers(kind, rows, INPUTS, 96)
    if kind == "int8 with one scale":
        return random_integers("int8", rows, INPUTS, whole_row(INPUTS))
    rng = np.random.default_rng(0)
    if kind == "nvfp4":
        codes, scales = rng.integers(0, 16, (rows, INPUTS)), rng.choice(60, (rows, INPUTS // 16))
        return fp4(NVFP4, codes, scales, normal(rows))
    if kind == "fp8":
        codes, scales = np.uint8(rng.integers(0, 127, (rows, INPUTS))), normal(rows, 65)
        return Slice(Format("fp8", 128), codes, scales, np.zeros(scales.shape, np.uint8))
    return stored_as(kind, normal(rows, INPUTS, seed=1))


@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize(
    "kind", ["bfloat16", "float32", "fp8", "nvfp4", "int4", "int8", "int8 with one scale"]
)
def test_slabs_give_the_bits_of_an_unbroken_sum(kernels, kind, is_rounded):
    op, x = Linear.of({"w": 290}, INPUTS, bias=True), normal(37, INPUTS)
    given, residual = {"w": weights_in(kind, 290)}, normal(37, 290, seed=2)
    rounding = {"round_inputs": is_rounded, "int16": is_rounded}
    rig = Rig(kernels, op, x, residual, given=given, threads=1, **rounding)
    alone = rig.run_in_pieces(*range(1, len(x)))
    assert error(alone, oracle.linear(op, rig.source, x) + residual) < 0.02
    assert_array_equal(rig.run(), alone)
    for end in (17, 30):  # two tiles and three, which may take each slab in strips
        assert_array_equal(rig.run(rig.span(3, end)), alone[3:end])


def test_bands_of_unequal_height_keep_their_own_paused_sums(kernels):
    op, x = Linear.of({"w": 2 * 200}, 1100, gated=True), normal(203, 1100)
    rig = Rig(kernels, op, x, threads=2)
    assert_array_equal(rig.run(), rig.run_in_pieces(*range(1, len(x))))
