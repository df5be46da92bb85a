"""Prepares attention in one launch: norms, the rotary embedding, and the writes to the cache."""

# mypy: allow-untyped-decorators

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stanchion.backends.device.batch import Batch
from stanchion.backends.device.layers import AttentionLayer, KeyLayer
from stanchion.backends.device.weights import NormWeights
from stanchion.backends.triton.chip import UNFUSED, blocks, padded
from stanchion.backends.triton.fp8 import store_cached
from stanchion.backends.triton.rows import moments, weigh
from stanchion.types import step

BLOCK_VALUES = 2048
AXES = tl.constexpr(step.AXES)


def rotate_and_store(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    layer: KeyLayer,
    batch: Batch,
    dtype: torch.dtype,
) -> Tensor:
    """Gives the queries as [rows, heads, rotations, size]."""
    (rows, heads, size), kv_heads, rotary = queries.shape, layer.keys.shape[1], layer.rotary
    out = queries.new_empty((rows, heads, rotary.distances, size), dtype=dtype)
    height, pairs = max(1, BLOCK_VALUES // padded(size)), rotary.table.shape[2]
    key_programs = 0 if keys is None else blocks(rows * kv_heads, height)
    cached_values = value_norm = None
    if isinstance(layer, AttentionLayer) and values is not None:
        cached_values, value_norm = layer.values, layer.value_norm
    _prepare[(blocks(rows * heads, height) + key_programs,)](
        queries, keys, values, out, layer.keys, cached_values,
        rotary.table if pairs else None, rotary.axes, batch.coordinates,
        batch.positions, batch.tables[layer.group].slots, rows, rotary.chunk, len(rotary.table) - 1,
        **_norm_arguments("query", layer.query_norm),
        **_norm_arguments("key", layer.key_norm),
        **_norm_arguments("value", value_norm),
        QUERY_STRIDE=queries.stride(0),
        KEY_STRIDE=None if keys is None else keys.stride(0),
        HEADS=heads,
        KV_HEADS=kv_heads,
        ROTATIONS=rotary.distances,
        SIZE=size,
        FIRST=rotary.first,
        PAIRS=pairs,
        INTERLEAVED=rotary.interleaved,
        HEIGHT=height,
        BLOCK=padded(size),
        **UNFUSED,
    )  # fmt: skip
    return out


def _norm_arguments(name: str, norm: NormWeights | None) -> dict[str, Any]:
    return {
        f"{name}_weight": norm and norm.weight,
        f"{name}_bias": norm and norm.bias,
        f"{name.upper()}_WIDTH": norm and len(norm.weight),
        f"{name.upper()}_EPSILON": norm and norm.epsilon,
        f"{name.upper()}_CENTRED": norm and norm.centred,
    }


@triton.jit(do_not_specialize=["row_count", "chunk", "last_turn"])
def _prepare(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    out: tl.tensor, cached_keys: tl.tensor, cached_values: tl.tensor,
    rotations: tl.tensor, axes: tl.tensor, coordinates: tl.tensor,
    positions: tl.tensor, slots: tl.tensor,
    row_count: tl.tensor, chunk: tl.tensor, last_turn: tl.tensor,
    query_weight: tl.tensor, query_bias: tl.tensor,
    QUERY_WIDTH: tl.constexpr, QUERY_EPSILON: tl.constexpr, QUERY_CENTRED: tl.constexpr,
    key_weight: tl.tensor, key_bias: tl.tensor,
    KEY_WIDTH: tl.constexpr, KEY_EPSILON: tl.constexpr, KEY_CENTRED: tl.constexpr,
    value_weight: tl.tensor, value_bias: tl.tensor,
    VALUE_WIDTH: tl.constexpr, VALUE_EPSILON: tl.constexpr, VALUE_CENTRED: tl.constexpr,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, ROTATIONS: tl.constexpr, SIZE: tl.constexpr,
    FIRST: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs take HEIGHT query heads each, and the rest as many KV heads."""
    lanes = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    at = tl.arange(0, BLOCK)[None, :]
    if axes is not None:
        axis = tl.load(axes + _pair(at, FIRST, PAIRS, INTERLEAVED), at >= FIRST, 0)
        positions = coordinates + axis
    STRIDE: tl.constexpr = 1 if axes is None else AXES
    query_programs = (row_count * HEADS + HEIGHT - 1) // HEIGHT
    if tl.program_id(0) < query_programs:
        rows = lanes // HEADS
        is_head = rows < row_count
        within = tl.load(positions + rows * STRIDE, is_head, 0) % chunk
        for apart in tl.static_range(ROTATIONS):
            turns = within + apart * chunk if apart < 2 else 2 * chunk - 1 + 0 * within
            x = _transform(
                queries + rows * QUERY_STRIDE + lanes % HEADS * SIZE, at, is_head,
                query_weight, query_bias, QUERY_WIDTH, QUERY_EPSILON, QUERY_CENTRED,
                rotations, tl.minimum(turns, last_turn), SIZE, FIRST, PAIRS, INTERLEAVED,
            )  # fmt: skip
            tl.store(out + (lanes * ROTATIONS + apart) * SIZE + at, x, is_head & (at < SIZE))
    elif keys is not None:
        heads = lanes - query_programs * HEIGHT
        rows = heads // KV_HEADS
        slot = tl.load(slots + rows, rows < row_count, -1).to(tl.int64)
        is_head = slot >= 0
        within = tl.load(positions + rows * STRIDE, is_head, 0) % chunk
        source = rows * KEY_STRIDE + heads % KV_HEADS * SIZE
        target = (slot * KV_HEADS + heads % KV_HEADS) * SIZE + at
        x = _transform(
            keys + source, at, is_head, key_weight, key_bias, KEY_WIDTH, KEY_EPSILON, KEY_CENTRED,
            rotations, within, SIZE, FIRST, PAIRS, INTERLEAVED,
        )  # fmt: skip
        store_cached(cached_keys + target, x, is_head & (at < SIZE))
        if values is not None:
            x = _transform(
                values + source, at, is_head,
                value_weight, value_bias, VALUE_WIDTH, VALUE_EPSILON, VALUE_CENTRED,
                None, within, SIZE, 0, 0, False,
            )  # fmt: skip
            store_cached(cached_values + target, x, is_head & (at < SIZE))


@triton.jit
def _pair(
    at: tl.tensor, FIRST: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    return ((at - FIRST) // 2 if INTERLEAVED else at - FIRST) % PAIRS


@triton.jit
def _transform(
    source: tl.tensor, at: tl.tensor, is_head: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    WIDTH: tl.constexpr, EPSILON: tl.constexpr, CENTRED: tl.constexpr,
    rotations: tl.tensor, turns: tl.tensor,
    SIZE: tl.constexpr, FIRST: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Heads with their first WIDTH dimensions normalised, and then those from FIRST rotated."""
    x = tl.load(source + at, is_head & (at < SIZE), 0)
    if weight is not None:
        mean, scale = moments(x, at < WIDTH, WIDTH, EPSILON, CENTRED)
        x = tl.where(at < WIDTH, weigh((x - mean) * scale, weight, bias, at, at < WIDTH), x)
    if rotations is not None:
        is_turned = (at >= FIRST) & (at < FIRST + 2 * PAIRS)
        is_second = (at - FIRST) % 2 == 1 if INTERLEAVED else at >= FIRST + PAIRS
        other = at + tl.where(is_second, -1, 1) * (1 if INTERLEAVED else PAIRS)
        partner = tl.load(source + other, is_head & is_turned, 0)
        if weight is not None and WIDTH > FIRST:
            partner = weigh((partner - mean) * scale, weight, bias, other, is_turned)
        angles = rotations + turns.to(tl.int64) * 2 * PAIRS + _pair(at, FIRST, PAIRS, INTERLEAVED)
        cos = tl.load(angles, is_head & is_turned, 1)
        sin = tl.load(angles + PAIRS, is_head & is_turned, 0)
        x = x * cos + tl.where(is_second, partner, -partner) * sin
    return x
