"""Prepares attention in one launch: rotates queries and keys, and stores keys and values."""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from stanchion.ops.tensors.batch import Batch
from stanchion.ops.tensors.kernels import AttentionLayer
from stanchion.ops.triton.chip import UNFUSED, blocks, padded
from stanchion.ops.triton.rows import weigh

BLOCK_VALUES = 2048


def rotate_and_store(
    queries: Tensor, keys: Tensor, values: Tensor | None, layer: AttentionLayer, batch: Batch
) -> Tensor:
    """The queries as [rows, heads, rotations, size]. Rotated pairs come out split in two halves."""
    (rows, heads, size), kv_heads, pairs = queries.shape, keys.shape[1], layer.rotations.shape[2]
    out = layer.keys.new_empty((rows, heads, layer.rotation_count, size))
    height = max(1, BLOCK_VALUES // padded(size))
    query_norm, key_norm = layer.query_norm, layer.key_norm
    _prepare[(blocks(rows * heads, height) + blocks(rows * kv_heads, height),)](
        queries, keys, values, out, layer.keys, layer.values,
        query_norm and query_norm.weight, query_norm and query_norm.bias,
        key_norm and key_norm.weight, key_norm and key_norm.bias,
        layer.rotations, batch.positions, batch.slots,
        rows, layer.tiling.chunk, len(layer.rotations) - 1,
        QUERY_EPSILON=query_norm and query_norm.epsilon,
        KEY_EPSILON=key_norm and key_norm.epsilon,
        QUERY_STRIDE=queries.stride(0),
        KEY_STRIDE=keys.stride(0),
        HEADS=heads,
        KV_HEADS=kv_heads,
        ROTATIONS=layer.rotation_count,
        SIZE=size,
        PAIRS=pairs,
        INTERLEAVED=layer.interleaved,
        HEIGHT=height,
        PLAIN_BLOCK=padded(size - 2 * pairs),
        PAIR_BLOCK=padded(pairs),
        **UNFUSED,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["row_count", "chunk", "last_turn"])
def _prepare(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    out: tl.tensor, cached_keys: tl.tensor, cached_values: tl.tensor,
    query_weight: tl.tensor, query_bias: tl.tensor, key_weight: tl.tensor, key_bias: tl.tensor,
    rotations: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    row_count: tl.tensor, chunk: tl.tensor, last_turn: tl.tensor,
    QUERY_EPSILON: tl.constexpr, KEY_EPSILON: tl.constexpr,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, ROTATIONS: tl.constexpr,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEIGHT: tl.constexpr, PLAIN_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs take HEIGHT query heads each, and the rest as many KV heads."""
    lanes = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    query_programs = (row_count * HEADS + HEIGHT - 1) // HEIGHT
    if tl.program_id(0) < query_programs:
        rows = lanes // HEADS
        is_head = rows < row_count
        within = tl.load(positions + rows, is_head, 0) % chunk
        for apart in tl.static_range(ROTATIONS):
            turns = tl.where(apart < 2, within + apart * chunk, 2 * chunk - 1)
            turns = tl.minimum(turns, last_turn)
            _rotate(
                queries + rows * QUERY_STRIDE + lanes % HEADS * SIZE,
                out + (lanes * ROTATIONS + apart) * SIZE,
                is_head, rotations + turns * 2 * PAIRS, query_weight, query_bias,
                QUERY_EPSILON, SIZE, PAIRS, INTERLEAVED, PLAIN_BLOCK, PAIR_BLOCK,
            )  # fmt: skip
    else:
        heads = lanes - query_programs * HEIGHT
        rows = heads // KV_HEADS
        slot = tl.load(slots + rows, rows < row_count, -1).to(tl.int64)
        is_head = slot >= 0
        within = tl.load(positions + rows, is_head, 0) % chunk
        source = rows * KEY_STRIDE + heads % KV_HEADS * SIZE
        target = (slot * KV_HEADS + heads % KV_HEADS) * SIZE
        _rotate(
            keys + source, cached_keys + target,
            is_head, rotations + within * 2 * PAIRS, key_weight, key_bias,
            KEY_EPSILON, SIZE, PAIRS, INTERLEAVED, PLAIN_BLOCK, PAIR_BLOCK,
        )  # fmt: skip
        if values is not None:
            at = tl.arange(0, 2 * PAIR_BLOCK)[None, :]
            is_kept = is_head & (at < SIZE)
            tl.store(cached_values + target + at, tl.load(values + source + at, is_kept), is_kept)


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, is_head: tl.tensor, angles: tl.tensor,
    weight: tl.tensor, bias: tl.tensor,
    EPSILON: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    PLAIN_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    PLAIN: tl.constexpr = SIZE - 2 * PAIRS
    pairs = tl.arange(0, PAIR_BLOCK)[None, :]
    is_pair = is_head & (pairs < PAIRS)
    firsts = PLAIN + (2 * pairs if INTERLEAVED else pairs)
    seconds = firsts + (1 if INTERLEAVED else PAIRS)
    a, b = tl.load(source + firsts, is_pair, 0), tl.load(source + seconds, is_pair, 0)
    if PLAIN > 0:
        at = tl.arange(0, PLAIN_BLOCK)[None, :]
        plain = tl.load(source + at, is_head & (at < PLAIN), 0)
        if weight is not None:
            scale = tl.rsqrt(tl.sum(plain * plain, 1)[:, None] / PLAIN + EPSILON)
            plain = weigh(plain * scale, weight, bias, at, at < PLAIN)
        tl.store(target + at, plain, is_head & (at < PLAIN))
    elif weight is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / SIZE + EPSILON)
        a = weigh(a * scale, weight, bias, firsts, pairs < PAIRS)
        b = weigh(b * scale, weight, bias, seconds, pairs < PAIRS)
    cos, sin = tl.load(angles + pairs, is_pair, 0), tl.load(angles + PAIRS + pairs, is_pair, 0)
    tl.store(target + PLAIN + pairs, a * cos - b * sin, is_pair)
    tl.store(target + PLAIN + PAIRS + pairs, b * cos + a * sin, is_pair)
