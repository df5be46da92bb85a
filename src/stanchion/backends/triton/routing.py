"""Routing: chooses each row's experts, sorts the choices into tiles, and sums the outputs."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from stanchion.backends.triton.activations import sigmoid
from stanchion.backends.triton.chip import UNFUSED, blocks
from stanchion.backends.triton.matmul import Routing, tile_height
from stanchion.ops import Router

ROUTE_VALUES = 512
SORT_BLOCK = 1024
MIX_VALUES = 1024


def route(logits: Tensor, router: Router, bias: Tensor | None, scales: Tensor | None) -> Tensor:
    rows, size = len(logits), router.experts // router.groups
    out = logits.new_empty((rows, 2 * router.chosen))
    group_block, member_block = map(triton.next_power_of_2, (router.groups, size))
    height = max(1, ROUTE_VALUES // (group_block * member_block))
    _route[(blocks(rows, height),)](
        logits.contiguous(), bias, scales, out, rows,
        GROUPS=router.groups,
        SIZE=size,
        GROUP_TOP=router.group_top,
        CHOSEN_GROUPS=router.chosen_groups,
        CHOSEN=router.chosen,
        SIGMOID=router.scoring == "sigmoid",
        NORMALISE=router.normalise,
        SCALE=router.scale,
        HEIGHT=height,
        GROUP_BLOCK=group_block,
        MEMBER_BLOCK=member_block,
        **UNFUSED,
    )  # fmt: skip
    return out


def sort_pairs(routes: Tensor, experts: int, dtype: torch.dtype) -> Routing:
    chosen = routes.shape[1] // 2
    count = len(routes) * chosen
    height = tile_height(blocks(count, experts), dtype)
    # Each expert in use leaves at most one tile part empty.
    tiles = count // height + min(count, experts)
    unused = routes.new_full((tiles * (height + 1),), -1, dtype=torch.int32)
    pairs, tile_experts = torch.split(unused, [tiles * height, tiles])
    _sort_pairs[(experts,)](
        routes, tile_experts, pairs, count, chosen, height, SORT_BLOCK, **UNFUSED
    )
    return Routing(routes, tile_experts, pairs.view(tiles, height))


def mix(outputs: Tensor, routes: Tensor, residual: Tensor | None) -> Tensor:
    rows, chosen, width = outputs.shape
    out = outputs.new_empty((rows, width))
    if out.numel():
        added = None if residual is None else residual.contiguous()
        _mix[(blocks(out.numel(), MIX_VALUES),)](
            outputs, routes, added, out, rows, chosen, width, MIX_VALUES, **UNFUSED
        )
    return out


@triton.jit(do_not_specialize=["row_count"])
def _route(
    logits: tl.tensor, bias: tl.tensor, scales: tl.tensor, out: tl.tensor, row_count: tl.tensor,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, GROUP_TOP: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr, CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALISE: tl.constexpr, SCALE: tl.constexpr,
    HEIGHT: tl.constexpr, GROUP_BLOCK: tl.constexpr, MEMBER_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK: tl.constexpr = GROUP_BLOCK * MEMBER_BLOCK
    rows = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    lanes = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (HEIGHT, BLOCK))
    experts = lanes // MEMBER_BLOCK * SIZE + lanes % MEMBER_BLOCK
    is_expert = (lanes // MEMBER_BLOCK < GROUPS) & (lanes % MEMBER_BLOCK < SIZE)
    x = tl.load(logits + rows * GROUPS * SIZE + experts, is_expert & (rows < row_count), 0)
    if SIGMOID:
        scores = sigmoid(x)
    else:
        x = tl.where(is_expert, x, -float("inf"))
        scores = tl.exp(x - tl.max(x, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    biased = scores if bias is None else scores + tl.load(bias + experts, is_expert, 0)

    is_open = is_expert
    if CHOSEN_GROUPS < GROUPS:
        members = tl.reshape(biased, (HEIGHT * GROUP_BLOCK, MEMBER_BLOCK))
        is_top = _take_best(members, tl.reshape(is_expert, members.shape), GROUP_TOP)
        groups = tl.reshape(tl.sum(tl.where(is_top, members, 0), 1), (HEIGHT, GROUP_BLOCK))
        is_group = tl.broadcast_to(tl.arange(0, GROUP_BLOCK)[None, :] < GROUPS, groups.shape)
        is_kept = _take_best(groups, is_group, CHOSEN_GROUPS)[:, :, None]
        is_kept = tl.broadcast_to(is_kept, (HEIGHT, GROUP_BLOCK, MEMBER_BLOCK))
        is_open &= tl.reshape(is_kept, (HEIGHT, BLOCK))
    is_chosen = _take_best(biased, is_open, CHOSEN)

    if NORMALISE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0), 1)[:, None] + 1e-20
    if scales is not None:
        scores *= tl.load(scales + experts, is_expert, 0)
    places = out + rows * 2 * CHOSEN + tl.cumsum(is_chosen.to(tl.int32), 1) - 1
    tl.store(places, experts.to(tl.float32), is_chosen & (rows < row_count))
    tl.store(places + CHOSEN, scores * SCALE, is_chosen & (rows < row_count))


@triton.jit
def _take_best(values: tl.tensor, is_open: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Marks COUNT open places in each row, whatever NaNs there are. Ties go to the lower index."""
    places = tl.arange(0, values.shape[1])[None, :]
    values = tl.where(values == values, values, -float("inf"))
    is_left = is_open
    for _ in range(COUNT):
        best = tl.max(tl.where(is_left, values, -float("inf")), 1)[:, None]
        first = tl.min(tl.where(is_left & (values == best), places, values.shape[1]), 1)
        is_left &= places != first[:, None]
    return is_open ^ is_left


@triton.jit(do_not_specialize=["count"])
def _sort_pairs(
    routes: tl.tensor, tile_experts: tl.tensor, pairs: tl.tensor, count: tl.tensor,
    CHOSEN: tl.constexpr, HEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program places one expert's pairs, after the most tiles that earlier experts could need.

    That may leave some tiles unused, but its work does not grow with the number of experts.
    """
    expert = tl.program_id(0)
    counts = tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, count, BLOCK):
        others = _expert_of(routes, first + tl.arange(0, BLOCK), count, CHOSEN)
        counts += ((others >= 0) & (others < expert)).to(tl.int32)
    earlier = tl.sum(counts, 0)
    end = (earlier // HEIGHT + tl.minimum(earlier, expert)) * HEIGHT
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        is_own = _expert_of(routes, at, count, CHOSEN) == expert
        places = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(pairs + places, at, is_own)
        tl.store(tile_experts + places // HEIGHT, expert, is_own & (places % HEIGHT == 0))
        end += tl.sum(is_own.to(tl.int32), 0)


@triton.jit
def _expert_of(
    routes: tl.tensor, pairs: tl.tensor, count: tl.tensor, CHOSEN: tl.constexpr
) -> tl.tensor:
    places = routes + pairs // CHOSEN * 2 * CHOSEN + pairs % CHOSEN
    return tl.load(places, pairs < count, -1).to(tl.int32)


@triton.jit(do_not_specialize=["row_count"])
def _mix(
    outputs: tl.tensor, routes: tl.tensor, residual: tl.tensor, out: tl.tensor,
    row_count: tl.tensor, CHOSEN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows, is_kept = at // WIDTH, at < row_count * WIDTH
    total = tl.full((BLOCK,), 0, tl.float32)
    for slot in tl.static_range(CHOSEN):
        weight = tl.load(routes + (2 * rows + 1) * CHOSEN + slot, is_kept, 0)
        total += weight * tl.load(outputs + (rows * CHOSEN + slot) * WIDTH + at % WIDTH, is_kept, 0)
    if residual is not None:
        total += tl.load(residual + at, is_kept, 0)
    tl.store(out + at, total, is_kept)
