"""Picks tokens by the rules, and with the noise, of csrc/kernels/sample.cpp."""

import torch
from torch import Tensor

from stanchion.backends.device.kernels import DrawSettings, Picks
from stanchion.backends.device.sampling import MULTIPLIERS, ODD
from stanchion.types.step import NO_TOKEN, NOT_FINITE, SAMPLE


def pick(logits: Tensor, scores: Tensor, settings: DrawSettings, sampled: Tensor) -> Picks:
    """Only the rows with a temperature pay for a sort and for noise."""
    tokens = scores.argmax(1)  # the first of the best
    is_barred = scores.gather(1, tokens[:, None])[:, 0].isneginf()
    if len(sampled):
        own = DrawSettings(*(field[sampled, None] for field in settings))
        tokens[sampled] = _sample(scores[sampled], own)
    target = settings.target
    tokens = torch.where(target == SAMPLE, tokens.masked_fill(is_barred, NO_TOKEN), target)
    ranks = 1 + (logits > logits.gather(1, tokens.clamp(min=0)[:, None])).sum(1)
    tokens = tokens.masked_fill(~logits.isfinite().all(1), NOT_FINITE)
    return Picks(tokens.int(), ranks.int(), logits.logsumexp(1))


def _sample(scores: Tensor, settings: DrawSettings) -> Tensor:
    _, inverse_temperature, top_k, top_p, min_p, noise_key = settings
    ordered, ids = scores.sort(descending=True, stable=True)
    weights = ((ordered - ordered[:, :1]) * inverse_temperature).exp()
    places = torch.arange(scores.shape[1], device=scores.device)
    is_kept = (weights >= min_p) & (places < top_k)
    kept = weights.masked_fill(~is_kept, 0)
    mass = kept.cumsum(1)
    is_kept &= (top_p >= 1) | (mass - kept < top_p * mass[:, -1:])
    is_kept[:, 0] = True
    speeds = (weights / _exponential_noise(noise_key, ids)).masked_fill(~is_kept, -1)
    return ids.gather(1, speeds.argmax(1, keepdim=True))[:, 0]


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
