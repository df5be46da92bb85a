"""One matmul kernel, for single matrices, heads and experts, with what follows the sum fused.

An output is a sum of segments of the inputs, in order, which the whole matrix's shape fixes. A
segment is one chain of tensor-core instructions, in order. The row count decides only the size of
a tile and of a block of inputs, and whether the segments run side by side.

The weights are the left operand. Any row count then takes the same tensor-core instruction, which
on Hopper needs 64 rows on that side, and expanded weights reach it straight from registers.

Where the chip multiplies FP8, such weights are not expanded: the inputs are rounded to meet them.
Each block is then summed alone, since those tensor cores keep fewer bits than float32 has.
"""

# mypy: allow-untyped-decorators

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from stanchion.backends.device.kernels import Deltas
from stanchion.backends.device.weights import Matrices
from stanchion.backends.triton.activations import activate, activation_arguments, gate
from stanchion.backends.triton.chip import UNFUSED, Chip, blocks, padded
from stanchion.backends.triton.fp8 import SCALED_INPUTS, load_input_scales, round_inputs
from stanchion.backends.triton.weights import (
    load_stored,
    load_weights,
    scale_places,
    weight_arguments,
)

DEPTH, LONG_DEPTH = 64, SCALED_INPUTS  # inputs in a block
# A narrower matrix has too few tiles to keep the memory busy, unless its inputs are split.
BUSY_ROWS = 32768  # stored rows, times segments
LEAST_SEGMENT = 896  # inputs; the copies that run ahead start again at each segment
SPLIT_ROWS = 1024  # rows, times segments; more make enough tiles by themselves
FINISH_BLOCK = 512


@dataclass(frozen=True, slots=True)
class Routing:
    """(row, chosen expert) pairs, sorted into tiles of one expert each. -1 marks what is unused."""

    routes: Tensor
    experts: Tensor  # [tiles]
    pairs: Tensor  # [tiles, height]


def tile_height(rows: int, dtype: torch.dtype) -> int:
    return min(padded(rows), 32 if dtype == torch.float32 else 128)


def segment_length(matrices: Matrices) -> int:
    """From the whole matrix, or a split over ranks would change the order of the sums."""
    whole_rows = matrices.whole_outputs * (1 + matrices.gated)
    count = max(1, min(matrices.inputs // LEAST_SEGMENT, BUSY_ROWS // whole_rows))
    return blocks(matrices.inputs, count * LONG_DEPTH) * LONG_DEPTH


def multiplies_fp8(chip: Chip, matrices: Matrices, dtype: torch.dtype) -> bool:
    kind, group = matrices.format.kind, matrices.format.group
    has_scale_for_block = group % SCALED_INPUTS == 0 or group >= matrices.inputs
    return chip.has_fp8 and kind == "fp8" and has_scale_for_block and dtype != torch.float32


def multiply(
    chip: Chip,
    x: Tensor,
    matrices: Matrices,
    dtype: torch.dtype,
    residual: Tensor | None = None,
    deltas: Deltas | None = None,
    routing: Routing | None = None,
) -> Tensor:
    rows, outputs, stored = len(x), matrices.outputs, matrices.values.shape[1]
    slots = routing.routes.shape[1] // 2 if routing else x.shape[1]
    out = x.new_empty((rows, slots, outputs), dtype=dtype)
    if not out.numel():
        return out
    depth, input_scales = DEPTH, None
    if is_fp8 := multiplies_fp8(chip, matrices, x.dtype):
        depth, (x, input_scales) = SCALED_INPUTS, round_inputs(x)
        matrices = replace(matrices, values=matrices.values.view(x.dtype))
    is_expanded = not (is_fp8 or matrices.format.is_float)
    segment = segment_length(matrices)
    segments = blocks(matrices.inputs, segment)
    is_split = segments > 1 and rows * slots * segments <= SPLIT_ROWS
    parts = x.new_empty((segments, rows * slots, stored), dtype=torch.float32) if is_split else None
    height = routing.pairs.shape[1] if routing else tile_height(rows, x.dtype)
    is_tall = height == 128
    if is_expanded and not is_tall and x.element_size() == 2 and chip.has_warp_groups:
        depth = LONG_DEPTH  # which halves the loop's own instructions, and the waits for scales
    # Two wide blocks of expanded weights would not fit in the registers, nor would four sums.
    is_roomy = (matrices.format.is_float or chip.has_warp_groups) and segments == 1
    is_wide = is_roomy or not matrices.gated
    if is_fp8:  # its products are one set more, which only tensor memory has room for
        is_wide = chip.has_tensor_memory and segments == 1 and not matrices.gated
    width = 128 if is_tall and is_wide else 64
    row_tiles = len(routing.experts) if routing else blocks(rows, height)
    weight_bytes = width * (1 + matrices.gated) * matrices.values.element_size()
    stage_bytes = depth * (weight_bytes + height * x.element_size())
    # Short tiles leave room for a second program on the processor.
    room = (chip.shared_memory - (16 << 10)) // (1 if is_tall else 2)
    stages = room // stage_bytes + (not chip.has_tall_products)  # these hold one in registers
    stages = max(2, min(4 if is_tall else 6, stages))
    finish = {"factors": matrices.factors, "bias": matrices.bias, "residual": residual, "out": out}
    finish |= {"deltas": deltas and deltas.values, "adapters": deltas and deltas.slots}
    finish |= activation_arguments(matrices.activation)
    tiles = row_tiles * blocks(outputs, width)
    _multiply[tiles, segments if is_split else 1, 1 if routing else slots](
        x=x,
        input_scales=input_scales,
        parts=parts,
        experts=routing and routing.experts,
        pairs=routing and routing.pairs,
        row_count=rows,
        row_tiles=row_tiles,
        input_count=matrices.inputs,
        **weight_arguments(matrices, depth, chip),
        **finish,
        ROW_STRIDE=x.stride(0),
        SLOT_STRIDE=x.stride(1) if x.shape[1] > 1 else 0,
        SLOTS=slots,
        OUTPUTS=outputs,
        SEGMENT=segment,
        SEGMENTS=segments,
        HEIGHT=height,
        WIDTH=width,
        WAITS=chip.races_on_register_operands and is_expanded,
        ONE_AT_A_TIME=chip.races_on_tensor_memory and is_fp8,  # nothing else reads sums in its loop
        SCALE_STAGES=stages if is_fp8 else None,  # or only a product's operands are fetched ahead
        num_warps=8 if is_tall else 4,
        num_stages=stages,
        **UNFUSED,
    )
    if is_split:
        _add_segments[rows * slots, blocks(outputs, FINISH_BLOCK)](
            parts=parts,
            routes=routing and routing.routes,
            **finish,
            SLOTS=slots,
            STORED=stored,
            OUTPUTS=outputs,
            SEGMENTS=segments,
            BLOCK=FINISH_BLOCK,
            **UNFUSED,
        )
    return out


@triton.jit(do_not_specialize=["row_count", "row_tiles", "input_count"])
def _multiply(
    x: tl.tensor, input_scales: tl.tensor,
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, factors: tl.tensor,
    bias: tl.tensor, deltas: tl.tensor, adapters: tl.tensor, residual: tl.tensor,
    out: tl.tensor, parts: tl.tensor,
    experts: tl.tensor, pairs: tl.tensor,
    row_count: tl.tensor, row_tiles: tl.tensor, input_count: tl.tensor,
    KIND: tl.constexpr, HAS_FP8: tl.constexpr, STORED: tl.constexpr, INPUTS: tl.constexpr,
    GROUP: tl.constexpr, RUN: tl.constexpr, DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    ROW_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, SLOTS: tl.constexpr, OUTPUTS: tl.constexpr,
    SEGMENT: tl.constexpr, SEGMENTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    WAITS: tl.constexpr, ONE_AT_A_TIME: tl.constexpr, SCALE_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """With `parts`, a program takes one segment and leaves its sums there."""
    GATED: tl.constexpr = STORED > OUTPUTS
    RAGGED: tl.constexpr = INPUTS % DEPTH > 0
    IN_TURN: tl.constexpr = SEGMENTS if parts is None else 1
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
    sources = targets // SLOTS * ROW_STRIDE + targets % SLOTS * SLOT_STRIDE
    stored = tl.minimum(columns, OUTPUTS - 1) if OUTPUTS % WIDTH else columns

    total = tl.full((WIDTH, HEIGHT), 0, tl.float32)
    up = tl.full((WIDTH, HEIGHT), 0, tl.float32)
    for segment in range(IN_TURN):
        chain = tl.full((WIDTH, HEIGHT), 0, tl.float32)
        up_chain = tl.full((WIDTH, HEIGHT), 0, tl.float32)
        start = (tl.program_id(1) + segment) * SEGMENT
        # Told a small count, the compiler unrolls a segment of FP8 whole, and on Ada that spills.
        length = input_count if SEGMENTS == 1 else tl.minimum(SEGMENT, input_count - start)
        for block in tl.range(
            (length + DEPTH - 1) // DEPTH,
            num_stages=SCALE_STAGES,
            disallow_acc_multi_buffer=ONE_AT_A_TIME,
        ):
            first = start + block * DEPTH
            at = first + tl.arange(0, DEPTH)
            is_read = is_row[None, :] & (at[:, None] < INPUTS) if RAGGED else is_row[None, :]
            inputs = tl.load(x + sources[None, :] + at[:, None], is_read, 0.0)
            if input_scales is not None:
                runs = scale_places(sources // INPUTS, 0, first, 1, INPUTS, DEPTH)
                input_scale = load_input_scales(input_scales + runs, is_row)
            for half in tl.static_range(STORED // OUTPUTS):
                sums, rows = up_chain if half else chain, stored + half * OUTPUTS
                if input_scales is None:
                    weights = load_weights(
                        values, scales, zeros, matrix, rows, first,
                        KIND, HAS_FP8, STORED, INPUTS, GROUP, RUN, DEPTH, RAGGED, inputs.dtype,
                    )  # fmt: skip
                    sums = _add_product(sums, weights, inputs, WAITS)
                else:
                    own = matrix * STORED + rows
                    codes = load_stored(values, own, first, INPUTS, DEPTH, 1, RAGGED)
                    places = scale_places(matrix, rows, first, STORED, INPUTS, GROUP)
                    product = tl.dot(codes, inputs) * tl.load(scales + places)[:, None]
                    sums = tl.fma(product, input_scale[None, :], sums)
                chain, up_chain = (chain, sums) if half else (sums, up_chain)
        total = chain if IN_TURN == 1 else total + chain
        up = up_chain if IN_TURN == 1 else up + up_chain

    if parts is None:
        _finish(
            total, up, factors, bias, deltas, adapters, residual, out,
            matrix, targets[None, :], is_row[None, :], columns[:, None],
            SLOTS, STORED, OUTPUTS, ACTIVATION, LIMIT,
        )  # fmt: skip
    else:
        is_kept = is_row[None, :] & (columns[:, None] < OUTPUTS)
        part = tl.program_id(1) * row_count * SLOTS + targets
        places = parts + part[None, :] * STORED + columns[:, None]
        tl.store(places, total, is_kept)
        if GATED:
            tl.store(places + OUTPUTS, up, is_kept)


@triton.jit
def _add_product(
    chain: tl.tensor, weights: tl.tensor, inputs: tl.tensor, WAITS: tl.constexpr
) -> tl.tensor:
    chain = tl.dot(weights, inputs, chain, input_precision="ieee")
    if WAITS:
        # Any other use of the sums makes the compiler wait for the product, here and now.
        chain = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [chain], tl.float32, True, 1)
    return chain


@triton.jit
def _add_segments(
    parts: tl.tensor, routes: tl.tensor, factors: tl.tensor, bias: tl.tensor,
    deltas: tl.tensor, adapters: tl.tensor, residual: tl.tensor, out: tl.tensor,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SLOTS: tl.constexpr,
    STORED: tl.constexpr, OUTPUTS: tl.constexpr, SEGMENTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    target, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_kept, matrix = columns < OUTPUTS, target % SLOTS
    if routes is not None:
        matrix = tl.load(routes + target // SLOTS * 2 * SLOTS + matrix).to(tl.int32)
        if matrix < 0:
            return
    total, up = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.float32)
    for segment in tl.static_range(SEGMENTS):
        places = parts + (segment * tl.num_programs(0) + target) * STORED + columns
        total += tl.load(places, is_kept, 0)
        if STORED > OUTPUTS:
            up += tl.load(places + OUTPUTS, is_kept, 0)
    _finish(
        total, up, factors, bias, deltas, adapters, residual, out,
        matrix, target, target >= 0, columns, SLOTS, STORED, OUTPUTS, ACTIVATION, LIMIT,
    )  # fmt: skip


@triton.jit
def _finish(
    total: tl.tensor, up: tl.tensor, factors: tl.tensor, bias: tl.tensor,
    deltas: tl.tensor, adapters: tl.tensor, residual: tl.tensor, out: tl.tensor,
    matrix: tl.tensor, targets: tl.tensor, is_row: tl.tensor, columns: tl.tensor,
    SLOTS: tl.constexpr, STORED: tl.constexpr, OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
) -> None:  # fmt: skip
    places, is_kept = targets * OUTPUTS + columns, is_row & (columns < OUTPUTS)
    stored = matrix * STORED + tl.minimum(columns, OUTPUTS - 1)
    is_adapted = is_kept
    if deltas is not None:
        is_adapted &= tl.load(adapters + targets // SLOTS, is_row, -1) >= 0
    own = targets * STORED + columns
    total = _amend(total, factors, bias, stored, deltas, own, is_adapted)
    if STORED > OUTPUTS:
        up = _amend(up, factors, bias, stored + OUTPUTS, deltas, own + OUTPUTS, is_adapted)
        total = gate(total, up, ACTIVATION, LIMIT)
    else:
        total = activate(total, ACTIVATION, LIMIT)
    if residual is not None:
        total += tl.load(residual + places, is_kept, 0)
    tl.store(out + places, total, is_kept)


@triton.jit
def _amend(
    x: tl.tensor, factors: tl.tensor, bias: tl.tensor, stored: tl.tensor,
    deltas: tl.tensor, own: tl.tensor, is_adapted: tl.tensor,
) -> tl.tensor:  # fmt: skip
    if factors is not None:
        x *= tl.load(factors + stored)
    if bias is not None:
        x += tl.load(bias + stored)
    if deltas is not None:
        x = tl.where(is_adapted, x + tl.load(deltas + own, is_adapted, 0), x)
    return x
