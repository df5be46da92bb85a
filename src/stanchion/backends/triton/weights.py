"""Reads a block of a matrix in any format, as floats."""

# mypy: allow-untyped-decorators

import math
from typing import Any

import triton
import triton.language as tl

from stanchion.ops.tensors.weights import Matrices
from stanchion.ops.triton.chip import Chip


def weight_arguments(matrices: Matrices, depth: int, chip: Chip) -> dict[str, Any]:
    """What a kernel passes on to `load_weights`, to read `depth` inputs at a time."""
    format = matrices.format
    kind = "fp8 as bytes" if format.kind == "fp8" and not chip.has_fp8 else format.kind
    return {
        "values": matrices.values,
        "scales": matrices.scales,
        "zeros": matrices.zeros,
        "KIND": "float" if format.is_float else kind,
        "STORED": matrices.values.shape[1],
        "INPUTS": matrices.inputs,
        "GROUP": format.group,
        "RUN": math.gcd(format.group, depth),
        "DEPTH": depth,
    }


@triton.jit
def load_weights(
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    matrix: tl.tensor, rows: tl.tensor, first: tl.tensor,
    KIND: tl.constexpr, STORED: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, DEPTH: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, DEPTH] from input `first` on. Each RUN inputs in it share a scale."""
    PER_BYTE: tl.constexpr = 2 if KIND == "int4" else 1
    WIDTH: tl.constexpr = (INPUTS + PER_BYTE - 1) // PER_BYTE
    at = tl.multiple_of(first // PER_BYTE, DEPTH // PER_BYTE) + tl.arange(0, DEPTH // PER_BYTE)
    places = values + (matrix * STORED + rows[:, None]) * WIDTH + at[None, :]
    block = tl.load(places, at[None, :] < WIDTH, 0) if RAGGED else tl.load(places)
    if KIND != "float":
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        groups = tl.minimum((first + tl.arange(0, DEPTH // RUN) * RUN) // GROUP, GROUPS - 1)
        shared = (matrix * GROUPS + groups[None, :]) * STORED + rows[:, None]
        if KIND == "int4":
            block = tl.interleave(block & 15, block >> 4)
        if KIND == "fp8":
            block = block.to(tl.float8e4nv, bitcast=True).to(tl.float32)
        elif KIND == "fp8 as bytes":
            # The same fields in float16, whose exponent's bias is larger by 8.
            bits = block.to(tl.uint16)
            bits = (bits & 0x80) << 8 | (bits & 0x7F) << 7
            block = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
        else:
            block = _offset_float(block) - _spread(_offset_float(tl.load(zeros + shared)), RUN)
        block *= _spread(tl.load(scales + shared).to(tl.float32), RUN)
    return block


@triton.jit
def _offset_float(byte: tl.tensor) -> tl.tensor:
    """2^23 + byte. A GPU converts integers to floats at a fraction of its other rates."""
    return (byte.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _spread(x: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    if x.shape[1] > 1:
        runs = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], RUN))
        x = tl.reshape(runs, (x.shape[0], x.shape[1] * RUN))
    return x
