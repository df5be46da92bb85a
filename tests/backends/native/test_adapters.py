"""LoRA in the matmul, against numpy in float64."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stanchion import ops
from stanchion.backends.native.adapters import Adapters
from stanchion.checkpoint.source import Delta
from stanchion.ops import Linear
from tests.backends.native import oracle
from tests.backends.native.rig import Rig, normal

INPUTS = 37


def delta(rows, rank):
    return Delta(rows, normal(rank, INPUTS, seed=rank) / 6, normal(len(rows), rank, seed=1) / 4)


def adapted(kernels, forward, *inputs, slots, dtype="float32"):
    rig = Rig(kernels, forward, *inputs)
    rig.adapters = Adapters(kernels, rig.weights.linears, dtype)
    for slot, deltas in enumerate(slots):
        rig.adapters.load(slot, deltas)
    return rig


def run(rig, slot, start=0, end=None):
    return rig.run(replace(rig.span(start, end or rig.length), adapter=slot))


def merged(rig, op, deltas, x):
    matrix = rig.source.matrix(op)
    for rows, a, b in deltas:
        matrix[rows] += np.float64(b) @ a
    y = x @ matrix.T
    if not op.gated:
        return oracle.activate(op.activation, y)
    return oracle.activate(op.activation, y[:, : op.outputs]) * y[:, op.outputs :]


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("dtype, error", [("float32", 1e-4), ("float16", 0.02), ("bfloat16", 0.2)])
def test_each_row_gains_its_own_adapters_delta_whatever_the_batch(kernels, gated, dtype, error):
    op, x = Linear.of({"w": 90}, INPUTS, activation=ops.SILU, gated=gated), normal(30, INPUTS)
    slots = [delta(range(7), 3), delta(range(7, 70), 20)], [delta(range(50, 90), 1)]
    rig = adapted(kernels, op, x, slots=[{op: deltas} for deltas in slots], dtype=dtype)
    alone = [run(rig, 0), run(rig, 1), Rig(kernels, op, x).run()]
    for out, deltas in zip(alone, [*slots, []], strict=True):
        assert_allclose(out, merged(rig, op, deltas, x), atol=error)
    mixed = rig.run(*(replace(rig.span(i, i + 1), adapter=(0, 1, -1)[i % 3]) for i in range(30)))
    assert_array_equal(mixed, [alone[i % 3][i] for i in range(30)])
    assert_array_equal(run(rig, 0, 4, 5), alone[0][4:5])
    rig.adapters.load(0, {})
    assert_array_equal(run(rig, 0), alone[2])


def test_a_ranks_share_of_the_outputs_keeps_its_bits(kernels):
    op, x = Linear.of({"w": 60}, INPUTS), normal(5, INPUTS)
    left, right = delta(range(25), 4), delta(range(25, 60), 9)
    whole = run(adapted(kernels, op, x, slots=[{op: [left, right]}]), 0)
    share = op.narrowed(range(19, 50))
    deltas = Delta(range(6), left.a, left.b[19:]), Delta(range(6, 31), right.a, right.b[:25])
    assert_array_equal(run(adapted(kernels, share, x, slots=[{share: deltas}]), 0), whole[:, 19:50])


def test_an_expert_takes_its_own_delta(kernels):
    experts = tuple(Linear.of({f"e{e}": 20}, INPUTS) for e in range(2))
    x, logits, change = normal(12, INPUTS), normal(12, 2, seed=1), [delta(range(20), 2)]

    def forward(x, logits):
        return ops.ExpertLinear(experts, 1)(x, ops.Router(2, 1)(logits))

    rig = adapted(kernels, forward, x, logits, slots=[{experts[1]: change}])
    plain, changed = merged(rig, experts[0], [], x), merged(rig, experts[1], change, x)
    assert_allclose(run(rig, 0), np.where(logits.argmax(1)[:, None], changed, plain), atol=1e-4)
    with pytest.raises(ValueError, match="cannot change other"):
        rig.adapters.load(0, {Linear.of({"other": 20}, INPUTS): change})


@pytest.mark.parametrize("int16", [False, True])
def test_base_rows_keep_their_bits_through_row_ops_that_a_matmul_takes_in(kernels, int16):
    """Alone, they are normalised as they are packed. Among adapters, they are sorted first."""
    op, x = Linear.of({"w": INPUTS}, INPUTS), normal(300, INPUTS)

    def forward(x):
        for layer in range(3):  # the later ones reuse buffers
            x = op(ops.Norm(f"norm{layer}", INPUTS, 1e-5)(x), x)
        return x

    rig = Rig(kernels, forward, x, int16=int16)
    adapters = Adapters(kernels, rig.weights.linears, "float16")
    adapters.load(0, {op: [delta(range(INPUTS), 5)]})
    alone = run(rig, 0), rig.run()
    assert (alone[0] != alone[1]).any(axis=1).all()
    mixed = rig.run(*(replace(rig.span(i, i + 1), adapter=-(i % 2)) for i in range(300)))
    assert_array_equal(mixed, [alone[i % 2][i] for i in range(300)])
