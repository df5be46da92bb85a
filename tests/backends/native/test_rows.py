"""Linears, experts and row-wise ops on odd shapes, against numpy in float64."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stanchion import ops
from stanchion.checkpoint.matrices import Slice
from stanchion.ops import Activation, Linear, Norm, Vector
from stanchion.ops.clamp import Clamp
from tests.backends.native import oracle
from tests.backends.native.rig import Rig, normal

ACTIVATIONS = [
    None,
    ops.SILU,
    ops.GELU,
    ops.GELU_ERF,
    ops.RELU2,
    ops.SIGMOID,
    Activation("softcap", 3),
]
CLAMPED = Activation("clamped_swiglu", 1.5)


def stored_as(kind, values):
    if kind == "bfloat16":
        return Slice.of_floats(np.uint16(values.view(np.uint32) >> 16))
    return Slice.of_floats(values.astype(kind))


@pytest.mark.parametrize("kind", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("outputs, inputs", [(1, 1), (33, 17), (130, 72), (1610, 20)])
def test_linear_is_right_and_a_rows_bits_do_not_depend_on_the_others(
    kernels, kind, gated, outputs, inputs
):
    op = Linear.of({"w": outputs * (1 + gated)}, inputs, bias=True, gated=gated)
    x, residual = normal(30, inputs), normal(30, outputs)
    given = {"w": stored_as(kind, normal(op.stored_rows, inputs, seed=1))}
    rig = Rig(kernels, op, x, residual, given=given)
    whole = rig.run()
    assert_allclose(whole, oracle.linear(op, rig.source, x) + residual, rtol=1e-4, atol=1e-4)
    for rows in range(1, 30):
        assert_array_equal(rig.run(rig.span(0, rows)), whole[:rows])


@pytest.mark.parametrize(
    "activation, gated", [*((a, g) for a in ACTIVATIONS for g in (False, True)), (CLAMPED, True)]
)
def test_each_activation_follows_the_bias_and_keeps_nan(kernels, activation, gated):
    op, x = Linear.of({"w": 42}, 5, bias=True, activation=activation, gated=gated), normal(9, 5)
    x[-1, 0] = np.nan
    rig = Rig(kernels, op, x)
    assert_allclose(rig.run(), oracle.linear(op, rig.source, x), atol=1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_far_from_zero(kernels, activation):
    x = np.float32([[-1e15, -300, -90, -9, -1e-3, 0, 1e-3, 9, 90, 300, 1e15]])
    out = Rig(kernels, ops.Scale(2, activation=activation), x).run()
    assert_allclose(out, oracle.activate(activation, 2 * np.float64(x)), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.uint16])
def test_every_16_bit_value_widens_exactly(kernels, dtype):
    table = Slice.of_floats(np.arange(2**16, dtype=np.uint16).view(dtype).reshape(2, -1))
    rig = Rig(kernels, ops.Embed(Linear.of({"w": 2}, 2**15)), length=2, given={"w": table})
    assert_array_equal(rig.run(rig.span(0, 2, tokens=[0, 1])), table.to_float32())


def test_a_share_of_a_table_gives_zeros_for_the_other_tokens(kernels):
    table = Linear.of({"w": 9}, 5)
    rig = Rig(kernels, ops.Embed(table.narrowed(range(3, 6))), length=4)
    wanted = rig.source.matrix(table)[[2, 3, 5, 6]] * [[0], [1], [1], [0]]
    assert_array_equal(rig.run(rig.span(0, 4, tokens=[2, 3, 5, 6])), wanted)
    with pytest.raises(ValueError, match="vocabulary"):
        rig.run(rig.span(0, 1, tokens=[9]))


def test_a_table_of_positions_ignores_the_tokens(kernels):
    table = Linear.of({"w": 9}, 5)
    rig = Rig(kernels, ops.Embed(table, by_position=True), length=10)
    out = rig.run(rig.span(7, 9, tokens=[50, 50]), rig.span(1, 2))
    assert_array_equal(out, rig.source.matrix(table)[[7, 8, 1]])
    with pytest.raises(ValueError, match="positions"):
        rig.run(rig.span(9, 10))


@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize(
    "op",
    [
        Norm("n", 37, 1e-5),
        Norm(None, 8, 0.5),
        Norm("n", 21, 1e-5, centred=True, bias=True),
        Norm("n", 57, 1e-5, groups=3),
    ],
)
def test_norms_are_right(kernels, op, heads):
    x = normal(11, heads * op.width) + 2
    rig = Rig(kernels, op, x)
    assert_allclose(rig.run(), oracle.norm(op, rig.source, x), atol=1e-5)


@pytest.mark.parametrize("width", [1, 19])
def test_sums_products_and_scales_spread_a_lone_column(kernels, width):
    x, y, scale = normal(10, 19), normal(10, width, seed=1), ops.Scale(3, Vector.of("s", width))
    rig = Rig(kernels, lambda x, y: ops.join(ops.add(x, y), ops.multiply(x, y), scale(x)), x, y)
    scaled = x * (3 * rig.source.vector(scale.weight))
    assert_array_equal(rig.run(), np.hstack([x + y, x * y, scaled]))


def test_columns_are_taken_in_the_order_given(kernels):
    x, op = normal(10, 19), ops.Columns((range(15, 19), range(0), range(1, 6, 2), range(2)))
    assert_array_equal(Rig(kernels, op, x).run(), x[:, [15, 16, 17, 18, 1, 3, 5, 0, 1]])


@pytest.mark.parametrize("has_residual", [False, True])
def test_experts_with_biases_are_mixed_by_their_scaled_weights(kernels, has_residual):
    router = ops.Router(7, 3, normalise=True, scale=2, expert_scales=Vector.of("scales", 7))
    up = Linear.of({"": 22}, 9, bias=True, activation=CLAMPED, gated=True)
    ups = tuple(replace(up, parts=Linear.of({f"up{e}": 22}, 9).parts) for e in range(7))
    downs = tuple(Linear.of({f"down{e}": 9}, 11, bias=True) for e in range(7))

    def forward(x, logits):
        routes = router(logits)
        hidden = ops.ExpertLinear(ups, 3)(x, routes)
        return ops.MixExperts(downs, 3)(hidden, routes, x if has_residual else None)

    x, logits = normal(20, 9), normal(20, 7, seed=1)
    rig = Rig(kernels, forward, x, logits)
    shares = np.exp(logits) * (logits >= np.sort(logits)[:, -3:-2])
    shares *= 2 * rig.source.vector(router.expert_scales) / shares.sum(1, keepdims=True)
    wanted = np.float64(x) * has_residual
    for e in range(7):
        hidden = oracle.linear(ups[e], rig.source, x)
        wanted += shares[:, [e]] * oracle.linear(downs[e], rig.source, hidden)
    assert_allclose(rig.run(), wanted, atol=1e-4)
    assert_array_equal(rig.run_in_pieces(1, 2, 9), rig.run())


def test_clamping_keeps_nan(kernels):
    op, x = Clamp(ops.Vector.of("low", 1), ops.Vector.of("high", 1)), normal(3, 21)
    x[0, 0] = np.nan
    given = {"low": np.float32([-0.5]), "high": np.float32([np.inf])}
    assert_array_equal(Rig(kernels, op, x, given=given).run(), x.clip(-0.5, np.inf))
