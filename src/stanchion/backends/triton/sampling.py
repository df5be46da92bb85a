"""Picks tokens by the rules, and with the noise, of sample.cpp. One program takes one row.

Nothing is sorted. A token's key is its weight and then its id, so no two are equal. Top-k bisects
for the least key to keep, first among the best of each lane, which seldom leaves any to drop. Top-p
only checks the winner, and if that lies outside, races again among the keys above it; the noise is
fixed, so that gives the winner of the nucleus. Both count in integers, whose sums have no order.
`beta` is the inverse temperature.
"""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from stanchion.backends.device import sampling
from stanchion.backends.device.kernels import DrawSettings, Picks
from stanchion.backends.triton.chip import UNFUSED, padded
from stanchion.types import step

LARGEST_BLOCK = 4096
SAMPLE, NOT_FINITE, NO_TOKEN = map(tl.constexpr, (step.SAMPLE, step.NOT_FINITE, step.NO_TOKEN))
ODD, FIRST_MULTIPLIER, SECOND_MULTIPLIER = map(tl.constexpr, (sampling.ODD, *sampling.MULTIPLIERS))
TOP_KEY = tl.constexpr(0x3F800001 << 32)  # above that of a weight of 1, which is the largest
FEW = tl.constexpr(6)  # surplus keys, which are quicker to drop one by one than by bisecting
INFINITY = tl.constexpr(float("inf"))


def pick(logits: Tensor, scores: Tensor, settings: DrawSettings) -> Picks:
    rows, vocabulary = logits.shape
    types = torch.int32, torch.int32, torch.float32
    picks = Picks(*(logits.new_empty(rows, dtype=dtype) for dtype in types))
    block = min(LARGEST_BLOCK, padded(vocabulary))
    _pick[(rows,)](logits, scores, *settings, *picks, vocabulary, block, num_warps=16, **UNFUSED)
    return picks


@triton.jit
def _pick(
    logits: tl.tensor, scores: tl.tensor,
    targets: tl.tensor, inverse_temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor,
    min_ps: tl.tensor, noise_keys: tl.tensor,
    tokens: tl.tensor, ranks: tl.tensor, normalisers: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    logits += row.to(tl.int64) * SIZE
    scores += row.to(tl.int64) * SIZE
    peaks, flaws = tl.full((BLOCK,), -INFINITY, tl.float32), tl.full((BLOCK,), 0, tl.int32)
    bests, best_ids = tl.full((BLOCK,), -INFINITY, tl.float32), tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, SIZE, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        logit = tl.load(logits + ids, ids < SIZE, -INFINITY)
        score = tl.load(scores + ids, ids < SIZE, -INFINITY)
        peaks = tl.maximum(peaks, logit)
        flaws |= tl.where(tl.abs(logit) < INFINITY, 0, (ids < SIZE).to(tl.int32))
        bests, best_ids = tl.maximum(bests, score), tl.where(score > bests, ids, best_ids)
    if tl.max(flaws, 0) > 0:
        tl.store(tokens + row, NOT_FINITE)
        return

    token = tl.load(targets + row)
    if token == SAMPLE:
        best, beta = tl.max(bests, 0), tl.load(inverse_temperatures + row)
        if best == -INFINITY:
            token = tl.full((), NO_TOKEN, tl.int32)
        elif beta == 0:
            token = tl.min(tl.where(bests == best, best_ids, SIZE), 0)
        else:
            # The best weight is 1, so min_p is a bound on the weight itself.
            least = tl.load(min_ps + row).to(tl.int32, bitcast=True).to(tl.int64) << 32
            top_k, top_p = tl.load(top_ks + row).to(tl.int64), tl.load(top_ps + row)
            if top_k < SIZE:
                _, keys = _weigh(scores, best, beta, best_ids, SIZE)
                least = _bound(tl.where(bests > -INFINITY, keys, 0), least, top_k)
                least = _bisect(scores, best, beta, least, top_k, SIZE, BLOCK)
            noise_key = tl.load(noise_keys + row)
            token = _race(scores, best, beta, least, noise_key, SIZE, BLOCK)
            if top_p < 1:
                mass, _, _ = _measure(scores, best, beta, least, True, SIZE, BLOCK)
                wanted = tl.ceil(top_p.to(tl.float64) * mass.to(tl.float64)).to(tl.int64)
                least, mass = _outranking(scores, best, beta, token, SIZE, BLOCK)
                while mass >= tl.maximum(wanted, 1):
                    token = _race(scores, best, beta, least, noise_key, SIZE, BLOCK)
                    least, mass = _outranking(scores, best, beta, token, SIZE, BLOCK)

    peak, own = tl.max(peaks, 0), tl.load(logits + tl.maximum(token, 0))
    totals, above = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, SIZE, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        logit = tl.load(logits + ids, ids < SIZE, -INFINITY)
        totals += tl.exp(logit - peak)
        above += (logit > own).to(tl.int32)
    tl.store(tokens + row, token)
    tl.store(ranks + row, 1 + tl.sum(above, 0))
    tl.store(normalisers + row, peak + tl.log(tl.sum(totals, 0)))


@triton.jit
def _weigh(
    scores: tl.tensor, best: tl.tensor, beta: tl.tensor, ids: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Weights and keys. The bits of a float that is not negative sort as it does."""
    weights = tl.exp((tl.load(scores + ids, ids < SIZE, -INFINITY) - best) * beta)
    return weights, weights.to(tl.int32, bitcast=True).to(tl.int64) << 32 | 0x7FFFFFFF - ids


@triton.jit
def _measure(
    scores: tl.tensor, best: tl.tensor, beta: tl.tensor, pivot: tl.tensor,
    BY_MASS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The number or mass of the keys from `pivot` up, the least of them, and the next below."""
    amounts, below = tl.full((BLOCK,), 0, tl.int64), tl.full((BLOCK,), 0, tl.int64)
    above = tl.full((BLOCK,), TOP_KEY, tl.int64)
    for first in range(0, SIZE, BLOCK):
        weights, keys = _weigh(scores, best, beta, first + tl.arange(0, BLOCK), SIZE)
        is_above = keys >= pivot
        amounts += tl.where(is_above, (weights * 2.0**40).to(tl.int64) if BY_MASS else 1, 0)
        above = tl.where(is_above, tl.minimum(above, keys), above)
        below = tl.where(is_above, below, tl.maximum(below, keys))
    return tl.sum(amounts, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _outranking(
    scores: tl.tensor, best: tl.tensor, beta: tl.tensor, token: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The least key that is above this token's, and the mass of all those."""
    _, key = _weigh(scores, best, beta, token, SIZE)
    mass, _, _ = _measure(scores, best, beta, key + 1, True, SIZE, BLOCK)
    return key + 1, mass


@triton.jit
def _bound(keys: tl.tensor, low: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """A key from `low` up that keeps the `wanted` number of these, if there are so many."""
    high = tl.full((), TOP_KEY, tl.int64)
    while low < high:
        pivot = (low + high + 1) >> 1
        count = tl.sum((keys >= pivot).to(tl.int32), 0)
        low, high = tl.where(count < wanted, low, pivot), tl.where(count > wanted, high, pivot - 1)
    return low


@triton.jit
def _bisect(
    scores: tl.tensor, best: tl.tensor, beta: tl.tensor, low: tl.tensor, wanted: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest key, from `low` up, that keeps the `wanted` number. Bounds jump to real keys."""
    high = tl.full((), TOP_KEY, tl.int64)
    kept, low, _ = _measure(scores, best, beta, low, False, SIZE, BLOCK)
    while kept > wanted:
        pivot = tl.where(kept - wanted <= FEW, low + 1, (low + high + 1) >> 1)
        count, above, below = _measure(scores, best, beta, pivot, False, SIZE, BLOCK)
        low, high = tl.where(count >= wanted, above, low), tl.where(count >= wanted, high, below)
        kept = tl.where(count >= wanted, count, kept)
    return low


@triton.jit
def _race(
    scores: tl.tensor, best: tl.tensor, beta: tl.tensor, least: tl.tensor,
    noise_key: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gumbel argmax, as the largest weight / E, where E = -ln(1 - u) is exponential noise."""
    leads, leaders = tl.full((BLOCK,), -1, tl.float32), tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, SIZE, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        weights, keys = _weigh(scores, best, beta, ids, SIZE)
        x = noise_key.to(tl.uint64, bitcast=True) + (ids + 1).to(tl.uint64) * ODD
        x = (x ^ x >> 30) * FIRST_MULTIPLIER
        x = (x ^ x >> 27) * SECOND_MULTIPLIER
        u = tl.minimum(((x ^ x >> 31) >> 11 | 1).to(tl.float32) * 2.0**-53, 1 - 2.0**-24)
        # A small u makes an unlikely token win, and 1 - u would round it away.
        series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
        noise = tl.where(u < 1 / 32, series, -tl.log(1 - u))
        speeds = tl.where(keys >= least, weights / noise, -1)
        leads, leaders = tl.maximum(leads, speeds), tl.where(speeds > leads, ids, leaders)
    return tl.min(tl.where(leads == tl.max(leads, 0), leaders, SIZE), 0)
