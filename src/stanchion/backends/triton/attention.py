"""One paged attention kernel, for grouped, latent, sparse, dual-chunk and windowed attention.

Each segment of keys is reduced from nothing, and segments are merged left to right. A program does
that for a whole tile, or for one segment whose result a second kernel merges: the bits are equal.
A tile always has the same shape, so a lone row runs the same instructions as one among many.
"""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from stanchion.backends.device.batch import Batch
from stanchion.backends.device.layers import AttentionLayer
from stanchion.backends.device.tiles import SEGMENT
from stanchion.backends.triton.chip import UNFUSED, Chip, blocks, padded
from stanchion.backends.triton.fp8 import load_cached
from stanchion.backends.triton.pages import find_slots

PARTIALS = 2048
MERGE_VALUES = 512
HELD_SUMS = 64 * 256  # of which registers hold two sets; past that, one is parked in memory
PARKED_COLUMNS = tl.constexpr(128)
LOG2_E = tl.constexpr(1.4426950408889634)
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a block with no visible key gives zeros, not NaN


def tile_shape(chip: Chip, key_size: int, value_size: int, dtype: torch.dtype) -> tuple[int, int]:
    """Query heads by keys. Two sets of sums for those heads have to fit in registers."""
    if key_size * dtype.itemsize <= 256:
        return 64, 64 if chip.has_warp_groups else 32
    if key_size > value_size and chip.has_tall_products and dtype.itemsize == 2:
        return 64, 32
    return 16, 32 if _stored_size(key_size, value_size) * dtype.itemsize <= 1280 else 16


def _stages(
    chip: Chip, lanes: int, keys: int, layer: AttentionLayer, dtype: torch.dtype, loads: int
) -> int:
    """Keys lie at the end of a chain of `loads`, and Triton shares the stages out between those.

    With two for each, one block is on its way while another is awaited, if there is room.
    """
    key_size, value_size = layer.keys.shape[2], layer.values.shape[2]
    blocks_held = 2 + (lanes == 64 and chip.has_tall_products)
    values = blocks_held * keys * _stored_size(key_size, value_size)
    has_room = (values + lanes * key_size) * dtype.itemsize < 0.8 * chip.shared_memory
    return 1 + 2 * loads if has_room else 2


def _stored_size(key_size: int, value_size: int) -> int:
    return key_size if key_size > value_size else key_size + value_size


def attend(
    chip: Chip,
    queries: Tensor,
    layer: AttentionLayer,
    batch: Batch,
    dtype: torch.dtype,
    selection: Tensor | None,
) -> Tensor:
    rows, heads, rotations, key_size = queries.shape
    _, kv_heads, value_size = layer.values.shape
    tiling, tiles, group = layer.tiling, batch.tiles[layer.tiling], heads // kv_heads
    tables = batch.tables[layer.group]
    lanes, keys = tile_shape(chip, key_size, value_size, queries.dtype)
    out = queries.new_empty((rows, heads, value_size), dtype=dtype)
    mixes = queries.new_empty((tiling.partials, heads, value_size), dtype=torch.float32)
    sums = queries.new_empty((tiling.partials, heads, 2), dtype=torch.float32)
    head_blocks = kv_heads * blocks(group, lanes)
    # The grid is fixed once it is captured, so programs stride over however many tiles there are.
    programs = max(min(rows, 2 * chip.processors), blocks(2 * chip.processors, head_blocks))
    parking = None
    if lanes * value_size > HELD_SUMS:
        parking = mixes.new_empty((programs, head_blocks, lanes, 2, padded(value_size)))
    _attend[head_blocks, programs](
        queries, layer.keys, layer.values, layer.scales, layer.sinks, selection, out, mixes, sums,
        parking, tiles.used, tiles.table, batch.positions, tables.origins, tables.pages,
        batch.joined_after if tiling.joins else None, tiling.window, tiling.chunk,
        HAS_FP8=chip.has_fp8,
        SELECTED=None if selection is None else selection.shape[1],
        PAGE_SIZE=tables.size,
        KV_HEADS=kv_heads,
        GROUP=group,
        ROTATIONS=rotations,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        SEGMENT=SEGMENT,
        LANES=lanes,
        KEYS=keys,
        VALUE_BLOCK=padded(value_size),
        REST_BLOCK=padded(key_size - value_size),
        num_warps=4 if value_size <= 256 else 8,
        num_stages=_stages(chip, lanes, keys, layer, queries.dtype, 2 + (selection is not None)),
        **UNFUSED,
    )  # fmt: skip
    height = max(1, MERGE_VALUES // padded(value_size))
    _merge_partials[(blocks(rows * heads, height),)](
        mixes, sums, layer.sinks, tiles.merges, out, rows,
        heads, value_size, height, padded(value_size), **UNFUSED,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["window", "chunk"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, scales: tl.tensor, sinks: tl.tensor,
    selection: tl.tensor, out: tl.tensor, mixes: tl.tensor, sums: tl.tensor,
    parking: tl.tensor, tile_count: tl.tensor, tiles: tl.tensor,
    positions: tl.tensor, origins: tl.tensor, pages: tl.tensor, joined_after: tl.tensor,
    window: tl.tensor, chunk: tl.tensor, HAS_FP8: tl.constexpr, SELECTED: tl.constexpr,
    PAGE_SIZE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, ROTATIONS: tl.constexpr,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, SEGMENT: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr, VALUE_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A lane is one query head of one row. A key longer than its value starts with that value."""
    ROW_LANES: tl.constexpr = GROUP if GROUP < LANES else LANES
    LATENT: tl.constexpr = KEY_SIZE > VALUE_SIZE
    PARKS: tl.constexpr = parking is not None
    TYPE: tl.constexpr = queries.dtype.element_ty
    kv_head = tl.program_id(0) % KV_HEADS
    lane_rows = tl.arange(0, LANES) // ROW_LANES
    members = tl.program_id(0) // KV_HEADS * ROW_LANES + tl.arange(0, LANES) % ROW_LANES
    heads = kv_head * GROUP + members
    keys, values = keys + kv_head * KEY_SIZE, values + kv_head * KEY_SIZE
    main, rest = tl.arange(0, VALUE_BLOCK)[None, :], VALUE_SIZE + tl.arange(0, REST_BLOCK)[None, :]

    # Addresses that were hoisted out of this loop would crowd the sums out of the registers.
    count, stride = tl.load(tile_count), tl.num_programs(1)
    for index in tl.range(tl.program_id(1), count, stride, disable_licm=True):
        tile = tiles + 5 * index
        row, partial = tl.load(tile), tl.load(tile + 4)
        first_key, end_key = tl.load(tile + 2), tl.load(tile + 3)
        is_lane = (lane_rows < tl.load(tile + 1)) & (members < GROUP)
        start, own_pages = tl.load(positions + row), pages + tl.load(origins + row)
        position = (start + lane_rows)[:, None]
        ahead, least_ahead = 0, 0  # keys that a row sees past its own; and the tile's first row
        if joined_after is not None:
            ahead = tl.load(joined_after + row + lane_rows, is_lane, 0)[:, None]
            least_ahead = tl.load(joined_after + row)
        scale = tl.load(scales + start + lane_rows, is_lane, 0)[:, None] * LOG2_E
        lanes = (row + lane_rows) * KV_HEADS * GROUP + heads

        whole_peak, whole_total = _start_merge(sinks, heads, is_lane & (partial < 0))
        whole_mix = tl.full((LANES, VALUE_BLOCK), 0, tl.float32)
        for edge in tl.range(first_key // SEGMENT * SEGMENT, end_key, SEGMENT, disable_licm=PARKS):
            peak = tl.full((LANES,), NO_PEAK, tl.float32)
            total = tl.full((LANES,), 0, tl.float32)
            mix = tl.full((LANES, VALUE_BLOCK), 0, tl.float32)
            for apart in range(ROTATIONS):
                low, high = tl.maximum(edge, first_key), tl.minimum(edge + SEGMENT, end_key)
                if ROTATIONS > 1:
                    chunk_start = (start // chunk - apart) * chunk
                    low = tl.maximum(low, tl.where(apart < 2, chunk_start, 0))
                    high = tl.minimum(high, chunk_start + chunk)
                    high = tl.where(high > low, high, 0)  # so that no block is left
                # Between these, every row sees every key, and a block needs no mask.
                all_see_from = tl.maximum(low, start + tl.load(tile + 1) - window)
                all_see_to = tl.minimum(high, start + 1 + least_ahead)
                query = queries + (lanes[:, None] * ROTATIONS + apart) * KEY_SIZE
                query_main = tl.load(query + main, is_lane[:, None] & (main < VALUE_SIZE), 0)
                if LATENT:
                    query_rest = tl.load(query + rest, is_lane[:, None] & (rest < KEY_SIZE), 0)
                for block in tl.range(low // KEYS * KEYS, high, KEYS, disable_licm=PARKS):
                    at = block + tl.arange(0, KEYS)
                    is_key = (at - low).to(tl.uint32) < (high - low).to(tl.uint32)  # both bounds
                    if selection is None:
                        slot = find_slots(own_pages, at, low, high, PAGE_SIZE)
                    else:
                        chosen = tl.load(selection + row * SELECTED + at, is_key, 0).to(tl.int32)
                        chosen = tl.minimum(tl.maximum(chosen, 0), start)
                        slot = find_slots(own_pages, chosen, 0, start + 1, PAGE_SIZE)
                    entry = slot[:, None] * (KV_HEADS * KEY_SIZE)
                    is_main = is_key[:, None] & (main < VALUE_SIZE)
                    key = load_cached(keys + entry + main, is_main, TYPE, HAS_FP8)
                    scores = tl.dot(query_main, tl.trans(key), input_precision="ieee") * scale
                    # Not chained: on Hopper two warp groups would each repeat one product, and
                    # on sm_100 older Tritons get chains in a loop wrong.
                    if LATENT:
                        is_rest = is_key[:, None] & (rest < KEY_SIZE)
                        tail = load_cached(keys + entry + rest, is_rest, TYPE, HAS_FP8)
                        scores += tl.dot(query_rest, tl.trans(tail), input_precision="ieee") * scale
                        value = key
                    else:
                        value = load_cached(values + entry + main, is_main, TYPE, HAS_FP8)
                    if (block < all_see_from) | (block + KEYS > all_see_to):
                        places = tl.arange(0, KEYS)[None, :]
                        earliest = tl.maximum(position + 1 - window, low) - block
                        latest = tl.minimum(position + ahead, high - 1) - block
                        is_seen = (places >= earliest) & (places <= latest)
                        scores = tl.where(is_seen, scores, -float("inf"))
                    higher = tl.maximum(peak, tl.max(scores, 1))
                    weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
                    peak, total = higher, total * fade + tl.sum(weights, 1)
                    mix *= fade[:, None]
                    mix = tl.dot(weights.to(value.dtype), value, mix, input_precision="ieee")
            if PARKS:
                whole_peak, whole_total = _merge_parked(
                    whole_peak, whole_total, peak, total, mix, parking, is_lane, edge > first_key
                )
            else:
                whole_peak, whole_total, whole_mix = _merge(
                    whole_peak, whole_total, whole_mix, peak, total, mix
                )
        if PARKS:
            whole_mix = tl.load(_parked(parking, LANES, VALUE_BLOCK) + main, is_lane[:, None], 0)

        is_kept = is_lane[:, None] & (main < VALUE_SIZE)
        if partial < 0:
            result = _divide(whole_mix, whole_total, is_lane)
            tl.store(out + lanes[:, None] * VALUE_SIZE + main, result, is_kept)
        else:
            kept = (partial + lane_rows) * KV_HEADS * GROUP + heads
            tl.store(mixes + kept[:, None] * VALUE_SIZE + main, whole_mix, is_kept)
            tl.store(sums + 2 * kept, whole_peak, is_lane)
            tl.store(sums + 2 * kept + 1, whole_total, is_lane)


@triton.jit(do_not_specialize=["row_count"])
def _merge_partials(
    mixes: tl.tensor, sums: tl.tensor, sinks: tl.tensor, merges: tl.tensor, out: tl.tensor,
    row_count: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    lanes, at = tl.program_id(0) * LANES + tl.arange(0, LANES), tl.arange(0, BLOCK)[None, :]
    merge, is_lane = merges + 3 * (lanes // HEADS), lanes < row_count * HEADS
    counts = tl.load(merge + 2, is_lane, 0)
    longest = tl.max(counts, 0)
    if longest == 0:
        return
    first, step = tl.load(merge, is_lane, 0), tl.load(merge + 1, is_lane, 0)
    peak, total = _start_merge(sinks, lanes % HEADS, is_lane)
    mix = tl.full((LANES, BLOCK), 0, tl.float32)
    for segment in tl.range(longest, num_stages=4):
        kept, is_kept = (first + segment * step) * HEADS + lanes % HEADS, segment < counts
        peak, total, mix = _merge(
            peak,
            total,
            mix,
            tl.load(sums + 2 * kept, is_kept, NO_PEAK),
            tl.load(sums + 2 * kept + 1, is_kept, 0),
            tl.load(mixes + kept[:, None] * SIZE + at, is_kept[:, None] & (at < SIZE), 0),
        )
    is_merged = (counts[:, None] > 0) & (at < SIZE)
    tl.store(out + lanes[:, None] * SIZE + at, _divide(mix, total, counts > 0), is_merged)


@triton.jit
def _start_merge(
    sinks: tl.tensor, heads: tl.tensor, is_lane: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A peak and a total. A sink is the first element of the merge: one score, with no value."""
    peak, total = tl.full(heads.shape, NO_PEAK, tl.float32), tl.full(heads.shape, 0, tl.float32)
    if sinks is not None:
        peak = tl.where(is_lane, tl.load(sinks + heads, is_lane, 0) * LOG2_E, peak)
        total = is_lane.to(tl.float32)
    return peak, total


@triton.jit
def _merge(
    peak: tl.tensor, total: tl.tensor, mix: tl.tensor,
    next_peak: tl.tensor, next_total: tl.tensor, next_mix: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Exact if either side is empty."""
    higher = tl.maximum(peak, next_peak)
    fade, next_fade = tl.exp2(peak - higher), tl.exp2(next_peak - higher)
    mix = mix * fade[:, None] + next_mix * next_fade[:, None]
    return higher, total * fade + next_total * next_fade, mix


@triton.jit
def _parked(parking: tl.tensor, LANES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """This program's place for each lane: the merged sums, and then a segment's."""
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    return parking + (program * LANES + tl.arange(0, LANES)[:, None]) * 2 * WIDTH


@triton.jit
def _merge_parked(
    peak: tl.tensor, total: tl.tensor, next_peak: tl.tensor, next_total: tl.tensor,
    next_mix: tl.tensor, parking: tl.tensor, is_lane: tl.tensor, has_begun: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """As `_merge`, through memory, a few columns at a time."""
    WIDTH: tl.constexpr = next_mix.shape[1]
    parked, is_lane = _parked(parking, next_mix.shape[0], WIDTH), is_lane[:, None]
    tl.store(parked + WIDTH + tl.arange(0, WIDTH)[None, :], next_mix, is_lane)
    tl.debug_barrier()
    merged_peak, merged_total = peak, total
    for first in range(0, WIDTH, PARKED_COLUMNS):
        own = parked + first + tl.arange(0, PARKED_COLUMNS)[None, :]
        mix, added = tl.load(own, is_lane & has_begun, 0), tl.load(own + WIDTH, is_lane, 0)
        merged_peak, merged_total, mix = _merge(peak, total, mix, next_peak, next_total, added)
        tl.store(own, mix, is_lane)
    tl.debug_barrier()
    return merged_peak, merged_total


@triton.jit
def _divide(mix: tl.tensor, total: tl.tensor, is_lane: tl.tensor) -> tl.tensor:
    return mix / tl.where(is_lane, total, 1)[:, None]
