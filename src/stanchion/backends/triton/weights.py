"""Reads a block of a matrix in any format, as floats."""

# mypy: allow-untyped-decorators

import math
from typing import Any

import triton
import triton.language as tl

from stanchion.backends.device.weights import Matrices
from stanchion.backends.triton.chip import Chip
from stanchion.backends.triton.fp8 import from_e4m3
from stanchion.backends.triton.nibbles import expand_e2m1, expand_int4


def weight_arguments(matrices: Matrices, depth: int, chip: Chip) -> dict[str, Any]:
    """What a kernel passes on to `load_weights`, to read `depth` inputs at a time."""
    format = matrices.format
    return {
        "values": matrices.values,
        "scales": matrices.scales,
        "zeros": matrices.zeros,
        "KIND": "float" if format.is_float else format.kind,
        "HAS_FP8": chip.has_fp8,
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
    KIND: tl.constexpr, HAS_FP8: tl.constexpr, STORED: tl.constexpr, INPUTS: tl.constexpr,
    GROUP: tl.constexpr, RUN: tl.constexpr, DEPTH: tl.constexpr, RAGGED: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, DEPTH] from input `first` on, less any factors. Each RUN inputs share a scale."""
    PER_BYTE: tl.constexpr = 2 if KIND == "int4" or KIND == "fp4" else 1
    block = load_stored(values, matrix * STORED + rows, first, INPUTS, DEPTH, PER_BYTE, RAGGED)
    if KIND != "float":
        starts = first + tl.arange(0, DEPTH // RUN) * RUN
        shared = scale_places(matrix, rows[:, None], starts[None, :], STORED, INPUTS, GROUP)
        scale = tl.load(scales + shared)
        if KIND == "fp8":
            block = from_e4m3(block, HAS_FP8).to(tl.float32) * _spread(scale, RUN)
        elif KIND == "int8":
            zero = _offset_float(tl.load(zeros + shared))
            block = (_offset_float(block) - _spread(zero, RUN)) * _spread(scale, RUN)
        elif KIND == "int4":
            zero = _spread(tl.load(zeros + shared), RUN // 2)
            block = expand_int4(block, zero, _spread(scale, RUN // 2), TYPE)
        else:
            if GROUP == 16:
                scale = from_e4m3(scale, HAS_FP8)
            else:
                scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
            block = expand_e2m1(block, TYPE) * _spread(scale.to(TYPE), RUN)
    return block.to(TYPE)


@triton.jit
def load_stored(
    values: tl.tensor, rows: tl.tensor, first: tl.tensor,
    INPUTS: tl.constexpr, DEPTH: tl.constexpr, PER_BYTE: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    WIDTH: tl.constexpr = (INPUTS + PER_BYTE - 1) // PER_BYTE
    at = tl.multiple_of(first // PER_BYTE, DEPTH // PER_BYTE) + tl.arange(0, DEPTH // PER_BYTE)
    places = values + rows[:, None] * WIDTH + at[None, :]
    return tl.load(places, at[None, :] < WIDTH, 0.0) if RAGGED else tl.load(places)


@triton.jit
def scale_places(
    matrix: tl.tensor, rows: tl.tensor, inputs: tl.tensor,
    STORED: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    return (matrix * GROUPS + tl.minimum(inputs // GROUP, GROUPS - 1)) * STORED + rows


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
