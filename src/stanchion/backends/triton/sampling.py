"""Picks tokens by the rules, and with the noise, of sample.cpp.

Many programs read a row's vocabulary, once, and sum up each run of its tokens. One program then
picks from those summaries, and goes back only to the runs whose best token could matter.

Nothing is sorted. A token's key is its weight and then its id, so no two are equal. Top-k bisects
for the least key to keep, first among the best of each run, which seldom leaves any to drop. Top-p
only checks the winner, and if that lies outside, races again among the keys above it; the noise is
fixed, so that gives the winner of the nucleus. A client knows its noise and could make each race
drop only one token, so after a few of them it bisects too. `beta` is the inverse temperature.
"""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from stanchion.backends.device import sampling
from stanchion.backends.device.kernels import DrawSettings, Picks
from stanchion.backends.device.penalties import FLOAT32
from stanchion.backends.triton.chip import UNFUSED, blocks, padded
from stanchion.types import step

RUN = tl.constexpr(64)  # tokens
RUNS_AT_ONCE = 32
SAMPLE, NOT_FINITE, NO_TOKEN = map(tl.constexpr, (step.SAMPLE, step.NOT_FINITE, step.NO_TOKEN))
ODD, FIRST_MULTIPLIER, SECOND_MULTIPLIER = map(tl.constexpr, (sampling.ODD, *sampling.MULTIPLIERS))
TOP_KEY = tl.constexpr(0x3F800001 << 32)  # above that of a weight of 1, which is the largest
FEW = tl.constexpr(6)  # surplus keys, which are quicker to drop one by one than by bisecting
RACES = tl.constexpr(12)  # top-p starts to bisect after this many
INFINITY, NO_MIN_P = tl.constexpr(float("inf")), tl.constexpr(float(FLOAT32.tiny))


def pick(logits: Tensor, scores: Tensor, settings: DrawSettings) -> Picks:
    rows, vocabulary = logits.shape
    runs = blocks(vocabulary, RUN.value)
    at_once = min(RUNS_AT_ONCE, padded(runs))
    summaries = [logits.new_empty((rows, runs), dtype=torch.float32) for _ in range(4)]
    leaders, lists = (logits.new_empty((rows, runs), dtype=torch.int32) for _ in range(2))
    _survey[rows, blocks(runs, at_once)](
        logits, scores, settings.inverse_temperature, settings.noise_key, *summaries, leaders,
        vocabulary, runs, at_once, num_warps=4, **UNFUSED,
    )  # fmt: skip
    types = torch.int32, torch.int32, torch.float32
    picks = Picks(*(logits.new_empty(rows, dtype=dtype) for dtype in types))
    _pick[(rows,)](
        logits, scores, *settings, *summaries, leaders, lists, *picks,
        vocabulary, runs, padded(runs), at_once * RUN.value, num_warps=16, **UNFUSED,
    )  # fmt: skip
    return picks


@triton.jit
def _survey(
    logits: tl.tensor, scores: tl.tensor, inverse_temperatures: tl.tensor, noise_keys: tl.tensor,
    peaks: tl.tensor, totals: tl.tensor, bests: tl.tensor, masses: tl.tensor, leaders: tl.tensor,
    SIZE: tl.constexpr, RUNS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """For each run: its logits' peak and total, its scores' best and mass, and its winner.

    The peak is infinite if any logit is not finite.
    """
    row, runs = tl.program_id(0), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    ids, own, is_run = runs[:, None] * RUN + tl.arange(0, RUN), row * RUNS + runs, runs < RUNS
    logit = tl.load(logits + row.to(tl.int64) * SIZE + ids, ids < SIZE, -INFINITY)
    peak = tl.max(tl.where((tl.abs(logit) < INFINITY) | (ids >= SIZE), logit, INFINITY), 1)
    tl.store(peaks + own, peak, is_run)
    tl.store(totals + own, tl.sum(tl.exp(_below(logit, peak)), 1), is_run)

    merits = tl.load(scores + row.to(tl.int64) * SIZE + ids, ids < SIZE, -INFINITY)
    best, beta = tl.max(merits, 1), tl.load(inverse_temperatures + row)
    tl.store(bests + own, best, is_run)
    if beta > 0:
        weights = tl.exp(_below(merits, best) * beta)
        tl.store(masses + own, tl.sum(weights, 1), is_run)
        merits = weights / _noise(tl.load(noise_keys + row), ids)
    tl.store(leaders + own, _winner(merits, ids, SIZE), is_run)


@triton.jit
def _below(values: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """How far each lies below its run's largest. A run may have no finite value."""
    return values - tl.where(largest > -INFINITY, largest, 0)[:, None]


@triton.jit
def _pick(
    logits: tl.tensor, scores: tl.tensor,
    targets: tl.tensor, inverse_temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor,
    min_ps: tl.tensor, noise_keys: tl.tensor,
    peaks: tl.tensor, totals: tl.tensor, bests: tl.tensor, masses: tl.tensor, leaders: tl.tensor,
    listed: tl.tensor, tokens: tl.tensor, ranks: tl.tensor, normalisers: tl.tensor,
    SIZE: tl.constexpr, RUNS: tl.constexpr, RUN_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, runs = tl.program_id(0), tl.arange(0, RUN_BLOCK)
    own, is_run = row * RUNS + runs, runs < RUNS
    logits += row.to(tl.int64) * SIZE
    scores += row.to(tl.int64) * SIZE
    listed += row * RUNS
    peak = tl.max(tl.load(peaks + own, is_run, -INFINITY), 0)
    if peak == INFINITY:
        tl.store(tokens + row, NOT_FINITE)
        return

    token = tl.load(targets + row)
    if token == SAMPLE:
        run_bests = tl.load(bests + own, is_run, -INFINITY)
        winners = tl.load(leaders + own, is_run, SIZE)
        best, beta = tl.max(run_bests, 0), tl.load(inverse_temperatures + row)
        if best == -INFINITY:
            token = tl.full((), NO_TOKEN, tl.int32)
        elif beta == 0:
            token = _winner(run_bests, winners, SIZE)
        else:
            scored, heaviest = (scores, best, beta), tl.exp((run_bests - best) * beta)
            min_p, top_k = tl.load(min_ps + row), tl.load(top_ks + row).to(tl.int64)
            top_p, noise_key = tl.load(top_ps + row), tl.load(noise_keys + row)
            if (top_k < SIZE) | (min_p > NO_MIN_P):
                # The best weight is 1, so min_p is a bound on the weight itself.
                least = _key(min_p, 0x7FFFFFFF)
                if top_k < SIZE:
                    least = _bound(_key(heaviest, runs * RUN + RUN - 1), least, top_k)
                kept = _list_runs(listed, _key(heaviest, runs * RUN) >= least)
                if top_k < SIZE:
                    least = _bisect(scored, kept, least, top_k, SIZE, BLOCK)
                token = _race(scored, kept, least, noise_key, SIZE, BLOCK)
                mass = tl.full((), 0, tl.int64)
                if top_p < 1:
                    mass, _, _ = _measure(scored, kept, least, True, SIZE, BLOCK)
            else:
                weights, _ = _weigh(scored, winners, SIZE)
                token = _winner(weights / _noise(noise_key, winners), winners, SIZE)
                mass = tl.sum(_units(heaviest * tl.load(masses + own, is_run, 0)), 0)
            if top_p < 1:
                wanted = tl.ceil(top_p.to(tl.float64) * mass.to(tl.float64)).to(tl.int64)
                token = _keep_to_nucleus(
                    token, scored, listed, heaviest, tl.maximum(wanted, 1), noise_key, SIZE, BLOCK
                )

    run_peaks = tl.load(peaks + own, is_run, -INFINITY)  # again, to spare the registers
    chosen = tl.load(logits + tl.maximum(token, 0))
    total = tl.sum(tl.exp(run_peaks - peak) * tl.load(totals + own, is_run, 0), 0)
    tl.store(tokens + row, token)
    tl.store(normalisers + row, peak + tl.log(total))
    likelier, above = _list_runs(listed, run_peaks > chosen), tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, likelier[1], BLOCK):
        ids = _listed_ids(likelier, first, SIZE, BLOCK)
        above += (tl.load(logits + ids, ids < SIZE, -INFINITY) > chosen).to(tl.int32)
    tl.store(ranks + row, 1 + tl.sum(above, 0))


@triton.jit
def _keep_to_nucleus(
    token: tl.tensor, scored: tl.tuple, listed: tl.tensor, heaviest: tl.tensor, wanted: tl.tensor,
    noise_key: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The winner among the fewest best keys with the `wanted` mass, from the winner among more."""
    key = _weigh(scored, token, SIZE)[1]
    high, rounds = tl.full((), TOP_KEY, tl.int64), tl.full((), 0, tl.int32)
    while key < high:  # the nucleus's least key is no higher than `high`
        pivot = tl.where(rounds < RACES, key, (key + high) >> 1) + 1
        higher = _list_runs(listed, _may_outrank(heaviest, key))
        ahead, _, below = _measure(scored, higher, pivot, True, SIZE, BLOCK)
        if ahead >= wanted:
            token = _race(scored, higher, pivot, noise_key, SIZE, BLOCK)
            key = _weigh(scored, token, SIZE)[1]
        else:
            high = below
        rounds += 1
    return token


@triton.jit
def _may_outrank(heaviest: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Which runs may hold a higher key. It compares halves, since whole keys spill registers."""
    wins_ties = tl.arange(0, heaviest.shape[0]) * RUN < 0x7FFFFFFF - key.to(tl.int32)
    return heaviest.to(tl.int32, bitcast=True) + wins_ties.to(tl.int32) > (key >> 32).to(tl.int32)


@triton.jit
def _list_runs(listed: tl.tensor, is_wanted: tl.tensor) -> tl.tuple:
    """The list, which overwrites the one before, and the count of its tokens."""
    counts = tl.cumsum(is_wanted.to(tl.int32), 0)
    tl.debug_barrier()
    tl.store(listed + counts - 1, tl.arange(0, is_wanted.shape[0]), is_wanted)
    tl.debug_barrier()
    return listed, tl.max(counts, 0) * RUN


@triton.jit
def _listed_ids(
    runs: tl.tuple, first: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """A block of their tokens. Spare ones are SIZE or more."""
    listed, count = runs
    at = first + tl.arange(0, BLOCK)
    return tl.load(listed + at // RUN, at < count, SIZE // RUN + 1) * RUN + at % RUN


@triton.jit
def _key(weights: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """The bits of a float that is not negative sort as it does."""
    return weights.to(tl.int32, bitcast=True).to(tl.int64) << 32 | 0x7FFFFFFF - ids


@triton.jit
def _units(weights: tl.tensor) -> tl.tensor:
    """As integers, whose sums have no order."""
    return (weights * 2.0**40).to(tl.int64)


@triton.jit
def _weigh(scored: tl.tuple, ids: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Weights and keys."""
    scores, best, beta = scored
    weights = tl.exp((tl.load(scores + ids, ids < SIZE, -INFINITY) - best) * beta)
    return weights, _key(weights, ids)


@triton.jit
def _measure(
    scored: tl.tuple, runs: tl.tuple, pivot: tl.tensor,
    BY_MASS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The number or mass of the keys from `pivot` up, the least of them, and the next below."""
    amounts, below = tl.full((BLOCK,), 0, tl.int64), tl.full((BLOCK,), 0, tl.int64)
    above = tl.full((BLOCK,), TOP_KEY, tl.int64)
    for first in range(0, runs[1], BLOCK):
        weights, keys = _weigh(scored, _listed_ids(runs, first, SIZE, BLOCK), SIZE)
        is_above = keys >= pivot
        amounts += tl.where(is_above, _units(weights) if BY_MASS else 1, 0)
        above = tl.where(is_above, tl.minimum(above, keys), above)
        below = tl.where(is_above, below, tl.maximum(below, keys))
    return tl.sum(amounts, 0), tl.min(above, 0), tl.max(below, 0)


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
    scored: tl.tuple, runs: tl.tuple, low: tl.tensor, wanted: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest key, from `low` up, that keeps the `wanted` number. Bounds jump to real keys."""
    high = tl.full((), TOP_KEY, tl.int64)
    kept, low, _ = _measure(scored, runs, low, False, SIZE, BLOCK)
    while kept > wanted:
        pivot = tl.where(kept - wanted <= FEW, low + 1, (low + high + 1) >> 1)
        count, above, below = _measure(scored, runs, pivot, False, SIZE, BLOCK)
        low, high = tl.where(count >= wanted, above, low), tl.where(count >= wanted, high, below)
        kept = tl.where(count >= wanted, count, kept)
    return low


@triton.jit
def _race(
    scored: tl.tuple, runs: tl.tuple, least: tl.tensor, noise_key: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gumbel argmax among the keys from `least` up, as the largest weight over noise."""
    leads, leaders = tl.full((BLOCK,), -1, tl.float32), tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, runs[1], BLOCK):
        ids = _listed_ids(runs, first, SIZE, BLOCK)
        weights, keys = _weigh(scored, ids, SIZE)
        speeds = tl.where(keys >= least, weights / _noise(noise_key, ids), -1)
        leads, leaders = tl.maximum(leads, speeds), tl.where(speeds > leads, ids, leaders)
    return _winner(leads, leaders, SIZE)


@triton.jit
def _winner(merits: tl.tensor, ids: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Along the last axis. A tie goes to the lower id."""
    return tl.min(tl.where(merits == tl.max(merits, -1, keep_dims=True), ids, SIZE), -1)


@triton.jit
def _noise(noise_key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Exponential: -ln(1 - u)."""
    x = noise_key.to(tl.uint64, bitcast=True) + (ids + 1).to(tl.uint64) * ODD
    x = (x ^ x >> 30) * FIRST_MULTIPLIER
    x = (x ^ x >> 27) * SECOND_MULTIPLIER
    u = tl.minimum(((x ^ x >> 31) >> 11 | 1).to(tl.float32) * 2.0**-53, 1 - 2.0**-24)
    # A small u makes an unlikely token win, and 1 - u would round it away.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
    return tl.where(u < 1 / 32, series, -tl.log(1 - u))
