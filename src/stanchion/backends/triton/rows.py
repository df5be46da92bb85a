"""The kernels that work on each row alone: embedding and normalisation."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from stanchion.ops.tensors.weights import Matrices, NormWeights
from stanchion.ops.triton.chip import UNFUSED, Chip, blocks, padded
from stanchion.ops.triton.weights import load_weights, weight_arguments

EMBED_ROWS, EMBED_DEPTH = 16, 128
NORM_VALUES = 2048  # that one program takes, unless a row has more


def embed(chip: Chip, tokens: Tensor, table: Matrices) -> Tensor:
    out = tokens.new_empty((len(tokens), table.inputs), dtype=torch.float32)
    _embed[blocks(len(tokens), EMBED_ROWS), blocks(table.inputs, EMBED_DEPTH)](
        tokens,
        out,
        len(tokens),
        **weight_arguments(table, EMBED_DEPTH, chip),
        HEIGHT=EMBED_ROWS,
        **UNFUSED,
    )
    return out


def normalise(x: Tensor, norm: NormWeights, dtype: torch.dtype) -> Tensor:
    out, (rows, width) = x.new_empty(x.shape, dtype=dtype), x.shape
    block = padded(width)
    height = max(1, NORM_VALUES // block)
    _normalise[(blocks(rows, height),)](
        x.contiguous(), norm.weight, norm.bias, out, rows, norm.epsilon, width, height, block,
        num_warps=8, **UNFUSED,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["row_count"])
def _embed(
    tokens: tl.tensor, out: tl.tensor, row_count: tl.tensor,
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    KIND: tl.constexpr, STORED: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, DEPTH: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    rows, first = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tl.program_id(1) * DEPTH
    ids = tl.load(tokens + rows, rows < row_count, 0).to(tl.int64)
    block = load_weights(
        values, scales, zeros, 0, ids, first, KIND, STORED, INPUTS, GROUP, RUN, DEPTH, True
    )
    columns = first + tl.arange(0, DEPTH)
    is_kept = (rows[:, None] < row_count) & (columns[None, :] < INPUTS)
    tl.store(out + rows[:, None] * INPUTS + columns[None, :], block, is_kept)


@triton.jit(do_not_specialize=["row_count"])
def _normalise(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, row_count: tl.tensor,
    EPSILON: tl.constexpr, WIDTH: tl.constexpr, HEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    is_kept = (rows < row_count) & (columns < WIDTH)
    block = tl.load(x + rows * WIDTH + columns, is_kept, 0)
    scale = tl.rsqrt(tl.sum(block * block, 1)[:, None] / WIDTH + EPSILON)
    block = weigh(block * scale, weight, bias, columns, columns < WIDTH)
    tl.store(out + rows * WIDTH + columns, block, is_kept)


@triton.jit
def weigh(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, columns: tl.tensor, is_column: tl.tensor
) -> tl.tensor:
    """The learned half of a norm."""
    x *= tl.load(weight + columns, is_column, 0)
    if bias is not None:
        x += tl.load(bias + columns, is_column, 0)
    return x
