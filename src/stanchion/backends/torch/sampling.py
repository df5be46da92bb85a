"""Picks tokens by the rules, and with the noise, of csrc/sample.cpp."""

import torch
from torch import Tensor

from stanchion.ops.tensors.kernels import Picks, Settings
from stanchion.ops.tensors.sampling import MULTIPLIERS, ODD
from stanchion.types.step import NO_TOKEN, NOT_FINITE, SAMPLE


def pick(logits: Tensor, scores: Tensor, settings: Settings) -> Picks:
    target, sharpness, top_k, top_p, min_p, noise_key = (field[:, None] for field in settings)
    ordered, ids = scores.sort(descending=True, stable=True)
    peak = ordered[:, :1]
    weights = ((ordered - peak) * sharpness).exp()
    places = torch.arange(scores.shape[1], device=scores.device)
    is_kept = (weights >= min_p) & (places < top_k) & (sharpness > 0)
    kept = weights.masked_fill(~is_kept, 0)
    mass = kept.cumsum(1)
    is_kept &= (top_p >= 1) | (mass - kept < top_p * mass[:, -1:])
    is_kept[:, 0] = True
    speeds = (weights / _exponential_noise(noise_key, ids)).masked_fill(~is_kept, -1)
    sampled = ids.gather(1, speeds.argmax(1, keepdim=True))
    tokens = torch.where(target == SAMPLE, sampled.masked_fill(peak.isneginf(), NO_TOKEN), target)
    ranks = 1 + (logits > logits.gather(1, tokens.clamp(min=0))).sum(1)
    tokens = tokens[:, 0].masked_fill(~logits.isfinite().all(1), NOT_FINITE)
    return Picks(tokens.int(), ranks.int(), logits.logsumexp(1))


def _exponential_noise(key: Tensor, ids: Tensor) -> Tensor:
    x = key + _signed(ODD) * (ids + 1)
    for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True):
        x = (x ^ _shifted(x, shift)) * _signed(multiplier)
    uniform = (_shifted(x ^ _shifted(x, 31), 11) | 1).float() * 2.0**-53
    return -torch.log1p(-uniform)


def _signed(bits: int) -> int:
    """PyTorch has no unsigned 64-bit arithmetic, but the signed kind wraps to the same bits."""
    return bits - (bits >> 63 << 64)


def _shifted(x: Tensor, shift: int) -> Tensor:
    return x >> shift & (1 << 64 - shift) - 1
