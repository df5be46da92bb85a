"""The kernels that work on each row alone: embedding, normalisation and scaling."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from stanchion.backends.device.weights import Matrices, NormWeights
from stanchion.backends.triton.activations import activate, activation_arguments
from stanchion.backends.triton.chip import UNFUSED, Chip, blocks, padded
from stanchion.backends.triton.weights import load_weights, weight_arguments
from stanchion.ops import Scale

EMBED_ROWS, EMBED_DEPTH = 16, 128
NORM_VALUES = 2048  # that one program takes, unless a row has more
SCALE_VALUES = 1024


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
    """Each group of each head counts as a row."""
    out, width = x.new_empty(x.shape, dtype=dtype), len(norm.weight) // norm.groups
    rows, block = x.numel() // width, padded(width)
    height = max(1, NORM_VALUES // block)
    _normalise[(blocks(rows, height),)](
        x.contiguous(), norm.weight, norm.bias, out, rows,
        norm.epsilon, norm.centred, norm.groups, width, height, block, num_warps=8, **UNFUSED,
    )  # fmt: skip
    return out


def scale(x: Tensor, op: Scale, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    _scale[(blocks(x.numel(), SCALE_VALUES),)](
        x.contiguous(), weight, out, x.numel(),
        FACTOR=op.factor,
        WIDTH=None if weight is None else len(weight),
        **activation_arguments(op.activation),
        BLOCK=SCALE_VALUES,
        **UNFUSED,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["row_count"])
def _embed(
    tokens: tl.tensor, out: tl.tensor, row_count: tl.tensor,
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    KIND: tl.constexpr, HAS_FP8: tl.constexpr, STORED: tl.constexpr, INPUTS: tl.constexpr,
    GROUP: tl.constexpr, RUN: tl.constexpr, DEPTH: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    rows, first = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tl.program_id(1) * DEPTH
    ids = tl.load(tokens + rows, rows < row_count, 0).to(tl.int64)
    block = load_weights(
        values, scales, zeros, 0, ids, first,
        KIND, HAS_FP8, STORED, INPUTS, GROUP, RUN, DEPTH, True, tl.float32,
    )  # fmt: skip
    columns = first + tl.arange(0, DEPTH)
    is_kept = (rows[:, None] < row_count) & (columns[None, :] < INPUTS)
    tl.store(out + rows[:, None] * INPUTS + columns[None, :], block, is_kept)


@triton.jit(do_not_specialize=["row_count"])
def _normalise(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, row_count: tl.tensor,
    EPSILON: tl.constexpr, CENTRED: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    is_kept = (rows < row_count) & (columns < WIDTH)
    block = tl.load(x + rows * WIDTH + columns, is_kept, 0)
    mean, scale = moments(block, columns < WIDTH, WIDTH, EPSILON, CENTRED)
    block = weigh((block - mean) * scale, weight, bias, rows % GROUPS * WIDTH + columns, is_kept)
    tl.store(out + rows * WIDTH + columns, block, is_kept)


@triton.jit(do_not_specialize=["count"])
def _scale(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, count: tl.tensor, FACTOR: tl.constexpr,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    block = tl.load(x + at, at < count, 0) * FACTOR
    if weight is not None:
        block *= tl.load(weight + at % WIDTH)
    tl.store(out + at, activate(block, ACTIVATION, LIMIT), at < count)


@triton.jit
def moments(
    x: tl.tensor, is_column: tl.tensor,
    WIDTH: tl.constexpr, EPSILON: tl.constexpr, CENTRED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """What a norm takes from each row, and what it then multiplies it by."""
    mean = tl.full((x.shape[0], 1), 0, tl.float32)
    if CENTRED:
        mean = tl.sum(tl.where(is_column, x, 0), 1)[:, None] / WIDTH
    x = tl.where(is_column, x - mean, 0)
    return mean, tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + EPSILON)


@triton.jit
def weigh(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, columns: tl.tensor, is_column: tl.tensor
) -> tl.tensor:
    """The learned half of a norm."""
    x *= tl.load(weight + columns, is_column, 0)
    if bias is not None:
        x += tl.load(bias + columns, is_column, 0)
    return x
