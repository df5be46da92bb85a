"""Small floats as bytes, since not every device has types for them."""

import functools

import torch
from torch import Tensor

from stanchion.checkpoint.matrices import FP4_SCALES, LEVELS, Format

LARGEST = 448.0


def encode(x: Tensor) -> Tensor:
    """The nearest e4m3 bits, with ties to even. What is too large becomes the largest."""
    size = x.abs().nan_to_num(LARGEST).clamp(max=LARGEST)
    bits = size.view(torch.int32)
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
    subnormal = (size * 512).round().int()
    return (torch.where(size < 2**-6, subnormal, normal) + 128 * (x < 0)).to(torch.uint8)


def decode(codes: Tensor, kind: str | Format, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values of a kind, or the scales of an fp4 format."""
    return _table(kind, codes.device, dtype)[codes.int()]


@functools.cache
def _table(kind: str | Format, device: torch.device, dtype: torch.dtype) -> Tensor:
    values = LEVELS[kind] if isinstance(kind, str) else FP4_SCALES[kind]
    return torch.from_numpy(values).to(device, dtype)
