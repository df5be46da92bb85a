"""The indexer of sparse attention: scores every earlier key, and lists the best without sorting."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from stanchion.backends.device.batch import Batch
from stanchion.backends.device.kernels import INDEXED_VALUES
from stanchion.backends.device.layers import KeyLayer
from stanchion.backends.triton.chip import UNFUSED, Chip, blocks, padded
from stanchion.backends.triton.fp8 import load_cached
from stanchion.backends.triton.pages import find_slots

KEYS = 64
LARGEST_BLOCK = 4096


def select(
    chip: Chip, queries: Tensor, weights: Tensor, layer: KeyLayer, batch: Batch, top: int
) -> Tensor:
    """Takes as many rows at a time as there is room to score against the longest context."""
    (rows, heads, _, size), length = queries.shape, len(layer.rotary.table)
    tables, out = batch.tables[layer.group], weights.new_empty((rows, top))
    height, stride = max(1, INDEXED_VALUES // length), blocks(length, KEYS) * KEYS
    ranks = weights.new_empty((min(rows, height), stride), dtype=torch.int32)
    for first in range(0, rows, height):
        count = min(height, rows - first)
        _score_keys[count, min(stride // KEYS, blocks(4 * chip.processors, count))](
            queries, layer.keys, weights.contiguous(), ranks,
            batch.positions, tables.origins, tables.pages, first,
            HAS_FP8=chip.has_fp8,
            PAGE_SIZE=tables.size,
            HEADS=heads,
            SIZE=size,
            TOP=top,
            STRIDE=stride,
            KEYS=KEYS,
            HEAD_BLOCK=padded(heads),
            BLOCK=padded(size),
            **UNFUSED,
        )  # fmt: skip
        block = min(LARGEST_BLOCK, padded(length))
        _list_best[(count,)](
            ranks, batch.positions, out, first, top, stride, block, num_warps=8, **UNFUSED
        )
    return out


@triton.jit(do_not_specialize=["first_row"])
def _score_keys(
    queries: tl.tensor, keys: tl.tensor, weights: tl.tensor, ranks: tl.tensor,
    positions: tl.tensor, origins: tl.tensor, pages: tl.tensor, first_row: tl.tensor,
    HAS_FP8: tl.constexpr, PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    TOP: tl.constexpr, STRIDE: tl.constexpr,
    KEYS: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Leaves integers that sort as the scores do."""
    row = first_row + tl.program_id(0)
    end = tl.load(positions + row) + 1
    if end <= TOP:
        return
    heads, dimensions = tl.arange(0, HEAD_BLOCK)[None, :], tl.arange(0, BLOCK)
    places = queries + (row * HEADS + heads) * SIZE + dimensions[:, None]
    query = tl.load(places, (heads < HEADS) & (dimensions[:, None] < SIZE), 0)
    weight = tl.load(weights + row * HEADS + heads, heads < HEADS, 0)
    own_pages = pages + tl.load(origins + row)
    for block in range(tl.program_id(1) * KEYS, end, tl.num_programs(1) * KEYS):
        at = block + tl.arange(0, KEYS)
        slots = find_slots(own_pages, at, 0, end, PAGE_SIZE)
        entries = keys + slots[:, None] * SIZE + dimensions[None, :]
        is_read = (at[:, None] < end) & (dimensions[None, :] < SIZE)
        key = load_cached(entries, is_read, query.dtype, HAS_FP8)
        products = tl.dot(key, query, input_precision="ieee")
        scores = tl.sum(tl.maximum(products, 0) * weight, 1)
        bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0 ties with 0
        ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
        tl.store(ranks + tl.program_id(0) * STRIDE + at, ordered)


@triton.jit(do_not_specialize=["first_row"])
def _list_best(
    ranks: tl.tensor, positions: tl.tensor, out: tl.tensor, first_row: tl.tensor,
    TOP: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = first_row + tl.program_id(0)
    end, own, out = tl.load(positions + row) + 1, ranks + tl.program_id(0) * STRIDE, out + row * TOP
    if end <= TOP:
        for first in range(0, TOP, BLOCK):
            at = first + tl.arange(0, BLOCK)
            tl.store(out + at, tl.where(at < end, at, -1).to(tl.float32), at < TOP)
        return

    # At least TOP ranks reach `low`, and `above` of them, which is fewer, pass `high`.
    low, high = tl.full((), -(1 << 31), tl.int64), tl.full((), (1 << 31) - 1, tl.int64)
    above = tl.full((), 0, tl.int32)
    while low < high:
        pivot = (low + high + 1) >> 1
        counts = tl.full((BLOCK,), 0, tl.int32)
        for first in range(0, end, BLOCK):
            at = first + tl.arange(0, BLOCK)
            reaches = tl.load(own + at, at < end, 0) >= pivot.to(tl.int32)
            counts += (reaches & (at < end)).to(tl.int32)
        count = tl.sum(counts, 0)
        low, above = tl.where(count >= TOP, pivot, low), tl.where(count < TOP, count, above)
        high = tl.where(count > TOP, high, pivot - 1)

    # Either exactly TOP reach `low`, or ties at it fill the places that those above leave.
    tie_room = tl.where(low > high, TOP, TOP - above)
    for first in range(0, end, BLOCK):
        at = first + tl.arange(0, BLOCK)
        rank = tl.load(own + at, at < end, 0)
        ties = ((rank == low) & (at < end)).to(tl.int32)
        is_kept = (at < end) & ((rank > low) | ((ties > 0) & (tl.cumsum(ties, 0) <= tie_room)))
        tl.store(out + tl.cumsum(is_kept.to(tl.int32), 0) - 1, at.to(tl.float32), is_kept)
        out += tl.sum(is_kept.to(tl.int32), 0)
        tie_room -= tl.sum(ties, 0)
