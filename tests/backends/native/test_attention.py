"""Attention and the indexer on odd shapes, against numpy in float64."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stanchion import ops
from stanchion.checkpoint.matrices import FP8_VALUES
from stanchion.ops import NO_ROPE, Attention, Linear, Norm, Rope, ScoreScale, Vector
from stanchion.types.step import Span
from tests.backends.native import oracle
from tests.backends.native.rig import Rig, normal

LENGTH = 300
CUTS = 1, 2, 100, 253, 255, 256, 257, 299
HALVES = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
# Each type's values from zero up, in the order of their bits.
LEVELS = {
    "float16": HALVES,
    "bfloat16": (np.arange(0x7F00, dtype=np.uint32) << 16).view(np.float32),
    "fp8": FP8_VALUES[:127],
}


class Sliding(Attention):
    """Its tables lack the pages that have left the window."""

    @property
    def cache(self):
        return replace(super().cache, reach=self.window - 1)


def rounded(kind, x):
    if kind == "float32":
        return x
    levels, size = np.float64(LEVELS[kind]), np.abs(np.float64(x))
    upper = np.searchsorted(levels, size).clip(1, len(levels) - 1)
    lean = (size - levels[upper - 1]) - (levels[upper] - size)
    return np.copysign(levels[upper - ((lean < 0) | (lean == 0) & (upper % 2 == 1))], x)


def rope(pairs, interleaved=False):
    return Rope(tuple(0.7**t for t in range(pairs)), interleaved=interleaved)


def attention(heads, kv_heads, size, rope=NO_ROPE, kind=Attention, **options):
    return kind("kv", heads, kv_heads, size, ScoreScale(size**-0.5), rope, **options)


def random_qkv(op, length=LENGTH):
    return normal(length, (op.heads + 2 * op.kv_heads) * op.head_size)


@pytest.mark.parametrize("kind", ["float32", *LEVELS])
@pytest.mark.parametrize(
    "heads, kv_heads, size, page_size",
    [(1, 1, 2, 1), (7, 1, 120, 16), (6, 3, 38, 5), (50, 1, 8, 280)],
)
def test_attention_is_right_and_the_same_however_it_is_cut(
    kernels, kind, heads, kv_heads, size, page_size
):
    op = attention(heads, kv_heads, size)
    qkv = 2 * random_qkv(op)
    rig = Rig(kernels, op, qkv, cache_type=kind, page_size=page_size)
    whole = rig.run()
    wanted = oracle.attention(op, rig.source, qkv, lambda x: rounded(kind, x))
    assert_allclose(whole, wanted, atol=1e-4)
    assert_array_equal(rig.run_in_pieces(*CUTS), whole)


@pytest.mark.parametrize(
    "op",
    [
        attention(4, 2, 22, rope(11)),
        attention(4, 2, 22, rope(3), query_norm=Norm("q", 22, 1e-6), key_norm=Norm("k", 22, 1e-6)),
        attention(3, 1, 40, rope(9, interleaved=True), value_norm=Norm(None, 40, 1e-6)),
        attention(6, 2, 8, rope(4), sinks=Vector.of("sinks", 6), window=9),
        attention(2, 1, 512, rope(32)),
    ],
    ids=["whole rope", "partial rope", "value norm", "sinks", "wide heads"],
)
def test_each_variant_is_right(kernels, op):
    rig = Rig(kernels, op, qkv := random_qkv(op))
    assert_allclose(whole := rig.run(), oracle.attention(op, rig.source, qkv), atol=1e-4)
    assert_array_equal(rig.run_in_pieces(*CUTS), whole)


@pytest.mark.parametrize("window, page_size", [(1, 16), (17, 16), (40, 3), (130, 50), (270, 16)])
def test_a_window_gives_the_same_bits_without_the_pages_that_left_it(kernels, window, page_size):
    op = attention(3, 1, 10, rope(5), Sliding, window=window)
    rig = Rig(kernels, op, qkv := random_qkv(op, 600), page_size=page_size)
    assert len(rig.span(599, 600).tables[0]) <= window // page_size + 2
    out = rig.run_in_pieces(*CUTS, *range(500, 600))
    assert_allclose(out, oracle.attention(op, rig.source, qkv), atol=1e-4)
    assert_array_equal(out, Rig(kernels, attention(3, 1, 10, rope(5), window=window), qkv).run())


def test_an_op_that_does_not_store_reads_the_cache_of_its_name(kernels):
    first = attention(4, 2, 12, rope(2))
    qkv, queries = random_qkv(first, 40), normal(40, 48, seed=1)
    other, second = replace(first, name="other", window=5), replace(first, stores=False)

    def forward(qkv, queries):
        return ops.join(first(qkv), other(ops.Scale(2)(qkv)), second(queries))

    rig = Rig(kernels, forward, qkv, queries)
    wanted = oracle.attention(first, rig.source, np.hstack([queries, qkv[:, 48:]]))
    assert_allclose(rig.run_in_pieces(17)[:, -48:], wanted, atol=1e-5)
    assert len(rig.pages.memory) == 2


def test_a_later_token_that_overflows_does_not_reach_an_earlier_one(kernels):
    qkv = np.zeros((4, 48))
    qkv[3] = 1e9
    out = Rig(kernels, attention(1, 1, 16), qkv, cache_type="float16").run()
    assert np.isfinite(out[:3]).all() and not np.isfinite(out[3]).any()


@pytest.mark.parametrize(
    "kind, beyond, wanted",
    [
        ("float16", [65519, 65520, 1e30], [65504, np.inf, np.inf]),
        ("bfloat16", [3.4e38], [np.inf]),
        ("fp8", [464, 480, -1e30, np.inf], [448, 448, -448, 448]),
    ],
)
def test_the_cache_rounds_to_nearest_even(kernels, kind, beyond, wanted):
    levels = LEVELS[kind]
    ties = (levels[:-1] + levels[1:]) / 2
    values = np.hstack([levels, ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf)])
    qkv = np.zeros((3, len(values) + len(beyond)))
    qkv[2] = *values, *beyond  # a lone token's output is its value
    op = attention(1, 1, qkv.shape[1])
    (out,) = Rig(kernels, op, qkv.reshape(1, -1), cache_type=kind, page_size=1).run()
    assert_array_equal(out, [*rounded(kind, values), *wanted])


@pytest.mark.parametrize(
    "span, problem",
    [
        (Span(0, [0], [[4]], 0), "outside the cache"),
        (Span(0, [0], [[-1]], 0), "outside the cache"),
        (Span(0, [0], [], 0), "lacks a page table"),
        (Span(16, [0], [[0]], 0), "do not cover"),
        (Span(20, [0], [[0, 1]], 0), "positions"),
        (Span(0, [0] * 41, [[0, 1, 2]], 0), "more rows"),
    ],
)
def test_a_wrong_step_raises(kernels, span, problem):
    rig = Rig(kernels, attention(1, 1, 8), normal(20, 24))
    with pytest.raises(ValueError, match=problem):
        rig.run(span, inputs=normal(1, 24))


def indexer(heads, top):
    norm = Norm("key", 12, 1e-6, centred=True, bias=True)
    inputs = normal(LENGTH, heads * 12), normal(LENGTH, 12, seed=1), normal(LENGTH, heads, seed=2)
    return ops.Indexer("index", heads, 12, top, rope(2), norm), inputs


@pytest.mark.parametrize("heads, top, page_size", [(2, 5, 16), (16, 270, 7), (6, 400, 16)])
def test_the_indexer_lists_the_best_positions(kernels, heads, top, page_size):
    op, inputs = indexer(heads, top)
    rig = Rig(kernels, op, *inputs, page_size=page_size)
    scores, whole = oracle.index_scores(op, rig.source, *inputs), rig.run()
    for position, listed in enumerate(whole):
        best = sorted(np.argsort(-scores[position, : position + 1], kind="stable")[:top])
        assert listed.tolist() == best + [-1] * (top - len(best))
    assert_array_equal(rig.run_in_pieces(*CUTS), whole)


@pytest.mark.parametrize("weight", [0, np.nan])
def test_where_all_scores_tie_the_first_positions_win(kernels, weight):
    op, (queries, key, weights) = indexer(3, top=4)
    assert (Rig(kernels, op, queries, key, weights * weight).run()[3:] == range(4)).all()


@pytest.mark.parametrize("kind", ["float32", "fp8"])
@pytest.mark.parametrize("top", [7, 270])
def test_latent_attention_sees_only_the_selection(kernels, kind, top):
    expand, norm = Linear.of({"expand": 3 * (5 + 6)}, 19), Norm("latent", 19, 1e-6)
    op = ops.LatentAttention("mla", 3, 5, 6, ScoreScale(0.3), rope(2, True), norm, expand)
    inputs, rng = (normal(LENGTH, 27), normal(LENGTH, 23, seed=1)), np.random.default_rng(0)
    selection, seen = np.full((LENGTH, top), -1), np.zeros((LENGTH, LENGTH))
    for position in range(LENGTH):
        listed = np.sort(rng.permutation(position + 1)[:top])
        selection[position, : len(listed)], seen[position, listed] = listed, 1
    rig = Rig(kernels, op, *inputs, selection, cache_type=kind, page_size=5)
    whole, wanted = rig.run(), oracle.latent_attention(op, rig.source, *inputs, seen)
    assert_allclose(whole, wanted, atol=1e-4 if kind == "float32" else 0.5)
    assert_array_equal(rig.run_in_pieces(*CUTS), whole)
    assert_array_equal(Rig(kernels, op, *inputs, cache_type=kind).run()[:top], whole[:top])


@pytest.mark.parametrize("window, page_size", [(None, 16), (900, 48)])
def test_a_deep_row_keeps_its_bits_with_more_heads_than_are_swept_at_once(
    kernels, window, page_size
):
    op = attention(7, 7, 128, rope(4), window=window)
    rig = Rig(kernels, op, random_qkv(op, 1100), cache_type="int16", page_size=page_size)
    whole = rig.run()
    assert_array_equal(rig.run(rig.span(1099, 1100)), whole[-1:])


@pytest.mark.parametrize("cache_type", ["bfloat16", "int16"])
@pytest.mark.parametrize("heads, threads", [(2, 1), (12, 3)])
def test_streams_on_a_common_prefix_keep_their_bits(kernels, cache_type, heads, threads):
    """They part at different pages, and one has other pages altogether."""
    op = attention(heads, 2, 8, rope(4), sinks=ops.Vector.of("sinks", heads))
    qkv = random_qkv(op, 1200)
    rig = Rig(kernels, op, qkv, cache_type=cache_type, threads=threads)
    whole, other = rig.run(), rig.run(rig.span(0, 600, 1), inputs=qkv[600:])
    ends = [1100, 255, 256, 257, 513, 1030, *range(770, 790, 2)]
    spans = [rig.span(end - 2, end) for end in ends]
    own = rig.span(0, 600).tables[0][:19] + rig.span(0, 1200, 1).tables[0][50:69]
    parted = Span(300, [0] * 299, [own], 0)
    rig.run(parted)
    spans += [Span(599, [0], [own], 0), rig.span(599, 600, 1)]
    rows = [row for end in ends for row in (end - 2, end - 1)] + [599]
    out = rig.run(*spans, inputs=qkv[[*rows, 1199]])
    assert_array_equal(out, np.vstack([whole[rows], other[-1]]))
