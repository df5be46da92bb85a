"""Small floats as bytes. Only Ada and later chips convert e4m3 themselves."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from stanchion.backends.triton.chip import TRITON_VERSION, UNFUSED, blocks

SCALED_INPUTS = 128  # that share a scale, as in the checkpoints that are trained in FP8
ROUNDED_RUNS = 16
IS_OLDER = tl.constexpr(TRITON_VERSION < (3, 9))


def round_inputs(x: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, slots, inputs] as e4m3, and a scale for each run of inputs, from that run alone."""
    runs = blocks(x.shape[2], SCALED_INPUTS)
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    scales = x.new_empty((*x.shape[:2], runs), dtype=torch.float32)
    _round_inputs[(blocks(scales.numel(), ROUNDED_RUNS),)](
        x.contiguous(), codes, scales, scales.numel(),
        x.shape[2], runs, SCALED_INPUTS, ROUNDED_RUNS, **UNFUSED,
    )  # fmt: skip
    return codes.view(torch.float8_e4m3fn), scales


@triton.jit(do_not_specialize=["count"])
def _round_inputs(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, count: tl.tensor,
    INPUTS: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """A scale is the power of two that brings the run's largest to between 128 and 256."""
    runs = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)
    at = (runs % RUNS * RUN)[:, None] + tl.arange(0, RUN)[None, :]
    places, is_kept = (runs // RUNS * INPUTS)[:, None] + at, (runs < count)[:, None] & (at < INPUTS)
    block = tl.load(x + places, is_kept, 0).to(tl.float32)
    exponent = tl.maximum(tl.max(block.to(tl.int32, bitcast=True) >> 23 & 255, 1), 8)
    inverse = ((261 - exponent) << 23).to(tl.float32, bitcast=True)
    store_cached(codes + places, block * inverse[:, None], is_kept)
    scale = ((exponent - 7) << 23).to(tl.float32, bitcast=True)
    # The codes saturate, so the scale has to say that a row has gone wrong.
    tl.store(scales + runs, tl.where(exponent < 255, scale, float("nan")), runs < count)


@triton.jit
def load_input_scales(places: tl.tensor, is_row: tl.tensor) -> tl.tensor:
    """An older Triton shares a load out between threads only if it has a value for each of them.

    Otherwise every thread fetches all the scales that it uses, and their addresses crowd the sums
    out of the registers. Read twice, those of 64 or 128 rows are enough.
    """
    if IS_OLDER and places.shape[0] >= 64:
        twice = places[:, None] + tl.full((1, 2), 0, tl.int32)
        scales, _ = tl.split(tl.load(twice, is_row[:, None], 0))
    else:
        scales = tl.load(places, is_row, 0)
    return scales


@triton.jit
def from_e4m3(codes: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    """As float16, which holds every value exactly."""
    if HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # The same fields in float16, whose exponent's bias is larger by 8.
        bits = codes.to(tl.uint16)
        values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
    return values


@triton.jit
def load_cached(
    places: tl.tensor, is_read: tl.tensor, TYPE: tl.constexpr, HAS_FP8: tl.constexpr
) -> tl.tensor:
    x = tl.load(places, is_read, 0)
    if places.dtype.element_ty == tl.uint8:
        x = from_e4m3(x, HAS_FP8)
    return x.to(TYPE)


@triton.jit
def store_cached(places: tl.tensor, x: tl.tensor, is_kept: tl.tensor) -> None:
    """Bytes take the nearest e4m3 value, with ties to even; what is too large takes the largest."""
    if places.dtype.element_ty == tl.uint8:
        size = tl.where(tl.abs(x) < 448, tl.abs(x), 448)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        subnormal = (size + 16384).to(tl.int32, bitcast=True) & 15  # the sum's last place is 2^-9
        x = tl.where(size < 2**-6, subnormal, normal) + tl.where(x < 0, 128, 0)
    tl.store(places, x, is_kept)
