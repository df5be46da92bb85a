"""Joined rows, given rows and coordinates, against numpy in float64."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stanchion import ops
from stanchion.ops import Attention, Linear, Rope, ScoreScale
from tests.backends.native import oracle
from tests.backends.native.rig import Rig, normal

LENGTH = 600
RANGES = (0, 3), (5, 6), (9, 530), (530, 571)


def with_coordinates(span, coordinates):
    return replace(span, coordinates=np.int32(coordinates[span.start : span.end]).tobytes())


@pytest.mark.parametrize(
    "heads, kv_heads, size, window, joins",
    [(2, 2, 32, None, True), (3, 1, 72, None, True), (2, 1, 64, 40, True), (1, 1, 8, None, False)],
)
def test_a_joined_row_sees_its_whole_range(kernels, heads, kv_heads, size, window, joins):
    scale = ScoreScale(size**-0.5)
    op = Attention("kv", heads, kv_heads, size, scale, ops.NO_ROPE, window=window, joins=joins)
    rig = Rig(kernels, op, qkv := normal(LENGTH, (heads + 2 * kv_heads) * size))
    seen = oracle.causal(LENGTH, window)
    for start, end in RANGES if joins else ():
        seen[start:end, start:end] |= np.tri(end - start, dtype=bool).T
    q, k, v = np.split(np.float64(qkv).reshape(LENGTH, -1, size), [heads, heads + kv_heads], 1)
    whole = rig.run(replace(rig.span(0, LENGTH), joined=RANGES))
    assert_allclose(whole, oracle.attend(q * scale.factor, k, v, seen), atol=1e-4)
    rig.spoil_cache()
    first = rig.run(replace(rig.span(0, 8), joined=RANGES[:2]))
    rest = rig.run(replace(rig.span(8, LENGTH), joined=RANGES[2:]), rig.span(0, 9, sequence=1))
    assert_array_equal(np.vstack([first, rest[:-9]]), whole)


@pytest.mark.parametrize("joined", [[(1, 4)], [(2, 9)], [(4, 4)], [(4, 6), (5, 7)]])
def test_ranges_that_leave_their_span_or_overlap_are_refused(kernels, joined):
    rig = Rig(kernels, ops.Pool("mean"), normal(9, 3))
    with pytest.raises(ValueError, match="joined"):
        rig.run(replace(rig.span(2, 8), joined=joined))


@pytest.mark.parametrize("kind", ["first", "mean"])
def test_pooling_fills_each_range_and_leaves_other_rows(kernels, kind):
    rig = Rig(kernels, ops.Pool(kind), x := normal(LENGTH, 21))
    wanted = x.copy()
    for start, end in RANGES:
        total = x[start:end].cumsum(0)[-1]
        wanted[start:end] = x[start] if kind == "first" else total / np.float32(end - start)
    out = rig.run(rig.span(7, 9), replace(rig.span(0, LENGTH), joined=RANGES))
    assert_array_equal(out, np.vstack([x[7:9], wanted]))


@pytest.mark.parametrize("interleaved", [False, True])
def test_each_pair_turns_by_the_coordinate_on_its_axis(kernels, interleaved):
    rope = Rope((1, 0.7, 0.5, 0.3, 0.1), interleaved=interleaved, axes=(0, 1, 2, 2, 1))
    op = Attention("kv", 2, 1, 12, ScoreScale(0.3), rope)
    rig = Rig(kernels, op, qkv := normal(40, 48))
    coordinates = np.random.default_rng(0).integers(40, size=(40, 3))
    q, k, v = np.split(np.float64(qkv).reshape(40, 4, 12), [2, 3], 1)
    q, k = (oracle.rotate(rope, x, coordinates[:, rope.axes]) for x in (q, k))
    out = rig.run(with_coordinates(rig.span(0, 40), coordinates))
    assert_allclose(out, oracle.attend(0.3 * q, k, v, oracle.causal(40)), atol=1e-4)
    positions = np.arange(40).repeat(3).reshape(40, 3)
    assert_array_equal(rig.run(with_coordinates(rig.span(0, 40), positions)), rig.run())
    with pytest.raises(ValueError, match="positions"):
        rig.run(with_coordinates(rig.span(0, 40), positions + 1))


def test_a_table_is_read_by_the_coordinate_on_its_axis(kernels):
    table = Linear.of({"w": 3}, 5)
    rig = Rig(kernels, ops.Embed(table, by_position=True, axis=2), length=8)
    coordinates = np.array([[50, 9, row % 3] for row in range(8)])
    out = rig.run(with_coordinates(rig.span(2, 8), coordinates))
    assert_array_equal(out, rig.source.matrix(table)[coordinates[2:, 2]])
    with pytest.raises(ValueError, match="positions"):
        rig.run(with_coordinates(rig.span(2, 8), coordinates + 1))


def test_given_rows_outlast_earlier_ops_and_are_zeros_when_absent(kernels):
    table = Linear.of({"w": 3}, 5)

    def forward(tokens):
        x = ops.Scale(2)(ops.Scale(2)(ops.Embed(table)(tokens)))
        return ops.add(x, ops.Given(5)(tokens))

    rig, given = Rig(kernels, forward, length=4), normal(4, 5)
    plain = np.float32(4 * rig.source.matrix(table)[[0] * 4])
    assert_array_equal(rig.run(given=given), plain + given)
    assert_array_equal(rig.run(), plain)


def test_a_page_that_is_read_and_written_elsewhere_serves_as_well(kernels):
    first, second = (Attention(name, 1, 1, 4, ScoreScale(1), ops.NO_ROPE) for name in "ab")
    rig = Rig(kernels, lambda x: ops.add(first(x), second(x)), normal(40, 12))
    whole, sources, targets = rig.run(), *(rig.span(0, 32, s).tables[0] for s in (0, 1))
    saved = [rig.pages.read(0, page) for page in sources]
    assert {len(page) for page in saved} == {rig.groups[0].page_bytes}
    rig.spoil_cache()
    for page, contents in zip(targets, saved, strict=True):
        rig.pages.write(0, page, contents)
    assert_array_equal(rig.run(rig.span(32, 40, sequence=1)), whole[32:])
    with pytest.raises(ValueError, match="bytes"):
        rig.pages.write(0, 0, saved[0][1:])
