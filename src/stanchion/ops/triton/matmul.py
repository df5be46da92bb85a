"""One matmul kernel, for single matrices, heads and experts, with bias, gate and residual fused.

An output is a sum of segments of the inputs, in order, and a segment is a chain of blocks, in
order. Both are fixed by the whole matrix's shape. The row count decides only how tall a tile is,
and whether the segments run side by side.

The weights are the left operand. Any row count then takes the same tensor-core instruction, which
on Hopper needs 64 rows on that side, and expanded weights reach it straight from registers.
"""

# mypy: allow-untyped-decorators

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from stanchion.ops.tensors.weights import Matrices
from stanchion.ops.triton.chip import UNFUSED, Chip, blocks, padded
from stanchion.ops.triton.weights import load_weights, weight_arguments

DEPTH = 64  # inputs in a block
# A matrix this narrow has too few tiles to keep the memory busy, unless its inputs are split.
NARROW_OUTPUTS = 8192
SEGMENTS = 4
LEAST_SEGMENT = 512
SPLIT_ROWS = 256  # more rows than this make enough tiles by themselves
FINISH_BLOCK = 512


@dataclass(frozen=True, slots=True)
class Routing:
    """(row, chosen expert) pairs, sorted into tiles of one expert each. -1 marks what is unused."""

    experts: Tensor  # [tiles]
    pairs: Tensor  # [tiles, height]
    chosen: int


def tile_height(rows: int, dtype: torch.dtype) -> int:
    return min(padded(rows), 32 if dtype == torch.float32 else 128)


def multiply(
    chip: Chip,
    x: Tensor,
    matrices: Matrices,
    residual: Tensor | None = None,
    routing: Routing | None = None,
) -> Tensor:
    rows, outputs, inputs = len(x), matrices.outputs, matrices.inputs
    slots = routing.chosen if routing else x.shape[1]
    out = x.new_empty((rows, slots, outputs), dtype=x.dtype if matrices.gated else torch.float32)
    if not out.numel():
        return out
    height = routing.pairs.shape[1] if routing else tile_height(rows, x.dtype)
    is_tall = height == 128
    # Two wide blocks of expanded weights would not fit in the registers.
    is_crowded = matrices.gated and not (matrices.format.is_float or chip.has_warp_groups)
    width = 128 if is_tall and not is_crowded else 64
    row_tiles = len(routing.experts) if routing else blocks(rows, height)
    tiles = row_tiles * blocks(outputs, width)
    is_plain = len(matrices.values) == 1 and not (matrices.gated or routing)
    is_narrow = matrices.whole_outputs <= NARROW_OUTPUTS and inputs >= SEGMENTS * LEAST_SEGMENT
    segments = SEGMENTS if is_plain and is_narrow else 1
    segment = blocks(inputs, segments * DEPTH) * DEPTH
    is_split = segments > 1 and rows <= SPLIT_ROWS
    parts = x.new_empty((segments, *out.shape), dtype=torch.float32) if is_split else None
    weight_bytes = width * (1 + matrices.gated) * matrices.values.element_size()
    stage_bytes = DEPTH * (weight_bytes + height * x.element_size())
    # Short tiles leave room for a second program on the processor.
    room = (chip.shared_memory - (16 << 10)) // (1 if is_tall else 2)
    stages = room // stage_bytes + (not chip.has_warp_groups)  # others hold one in registers
    _multiply[tiles, 1 if parts is None else segments, 1 if routing else slots](
        x=x,
        bias=matrices.bias,
        residual=residual,
        out=out if parts is None else parts,
        experts=routing and routing.experts,
        pairs=routing and routing.pairs,
        row_count=rows,
        row_tiles=row_tiles,
        **weight_arguments(matrices, DEPTH, chip),
        ROW_STRIDE=x.stride(0),
        SLOT_STRIDE=x.stride(1) if x.shape[1] > 1 else 0,
        SLOTS=slots,
        OUTPUTS=outputs,
        SEGMENT=segment,
        SEGMENTS=segments,
        SIDE_BY_SIDE=parts is not None,
        HEIGHT=height,
        WIDTH=width,
        num_warps=8 if is_tall else 4,
        num_stages=max(2, min(4 if is_tall else 6, stages)),
        **UNFUSED,
    )
    if parts is not None:
        _add_segments[rows, blocks(outputs, FINISH_BLOCK)](
            parts, matrices.bias, residual, out, rows, outputs, segments, FINISH_BLOCK, **UNFUSED
        )
    return out


@triton.jit(do_not_specialize=["row_count", "row_tiles"])
def _multiply(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, out: tl.tensor, experts: tl.tensor, pairs: tl.tensor,
    row_count: tl.tensor, row_tiles: tl.tensor,
    KIND: tl.constexpr, STORED: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, DEPTH: tl.constexpr, ROW_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr,
    SLOTS: tl.constexpr, OUTPUTS: tl.constexpr, SEGMENT: tl.constexpr, SEGMENTS: tl.constexpr,
    SIDE_BY_SIDE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    GATED: tl.constexpr = STORED > OUTPUTS
    RAGGED: tl.constexpr = SEGMENTS * SEGMENT > INPUTS
    # Programs that start together share their weights, and so find them in the L2 cache.
    row_tile = tl.program_id(0) % row_tiles
    columns = tl.program_id(0) // row_tiles * WIDTH + tl.arange(0, WIDTH)
    lanes = row_tile * HEIGHT + tl.arange(0, HEIGHT)
    if experts is None:
        matrix = tl.program_id(2).to(tl.int64)
        targets = lanes.to(tl.int64) * SLOTS + matrix
        is_row = lanes < row_count
    else:
        matrix = tl.load(experts + row_tile).to(tl.int64)
        if matrix < 0:
            return
        targets = tl.load(pairs + lanes).to(tl.int64)
        is_row = targets >= 0
    sources = x + targets // SLOTS * ROW_STRIDE + targets % SLOTS * SLOT_STRIDE
    stored = tl.minimum(columns, OUTPUTS - 1) if OUTPUTS % WIDTH else columns

    total = tl.full((WIDTH, HEIGHT), 0, tl.float32)
    up = tl.full((WIDTH, HEIGHT), 0, tl.float32)
    for segment in range(1 if SIDE_BY_SIDE else SEGMENTS):
        chain = tl.full((WIDTH, HEIGHT), 0, tl.float32)
        for block in range(SEGMENT // DEPTH):
            first = (tl.program_id(1) + segment) * SEGMENT + block * DEPTH
            at = first + tl.arange(0, DEPTH)
            is_read = is_row[None, :] & (at[:, None] < INPUTS) if RAGGED else is_row[None, :]
            inputs = tl.load(sources[None, :] + at[:, None], is_read, 0)
            weights = load_weights(
                values, scales, zeros, matrix, stored, first,
                KIND, STORED, INPUTS, GROUP, RUN, DEPTH, RAGGED,
            )  # fmt: skip
            chain = tl.dot(weights.to(inputs.dtype), inputs, chain, input_precision="ieee")
            if GATED:
                weights = load_weights(
                    values, scales, zeros, matrix, stored + OUTPUTS, first,
                    KIND, STORED, INPUTS, GROUP, RUN, DEPTH, RAGGED,
                )  # fmt: skip
                up = tl.dot(weights.to(inputs.dtype), inputs, up, input_precision="ieee")
        total = chain if SIDE_BY_SIDE or SEGMENTS == 1 else total + chain

    places = targets[None, :] * OUTPUTS + columns[:, None]
    is_kept = is_row[None, :] & (columns[:, None] < OUTPUTS)
    if SIDE_BY_SIDE:
        places += tl.program_id(1) * row_count * OUTPUTS
    else:
        if bias is not None:
            total += tl.load(bias + matrix * STORED + stored)[:, None]
            if GATED:
                up += tl.load(bias + matrix * STORED + OUTPUTS + stored)[:, None]
        if GATED:
            total = total / (1 + tl.exp(tl.minimum(-total, 88.0))) * up
        if residual is not None:
            total += tl.load(residual + places, is_kept, 0)
    tl.store(out + places, total, is_kept)


@triton.jit(do_not_specialize=["row_count"])
def _add_segments(
    parts: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor, row_count: tl.tensor,
    OUTPUTS: tl.constexpr, SEGMENTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, is_kept = tl.program_id(0) * OUTPUTS + columns, columns < OUTPUTS
    total = tl.full((BLOCK,), 0, tl.float32)
    for segment in tl.static_range(SEGMENTS):
        total += tl.load(parts + segment * row_count * OUTPUTS + places, is_kept, 0)
    if bias is not None:
        total += tl.load(bias + columns, is_kept, 0)
    if residual is not None:
        total += tl.load(residual + places, is_kept, 0)
    tl.store(out + places, total, is_kept)
