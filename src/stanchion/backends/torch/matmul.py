"""Matmuls on weights in any format, with experts batched in shapes that their routes do not set."""

import torch
from torch import Tensor

from stanchion.backends.device.kernels import Deltas
from stanchion.backends.device.weights import Matrices
from stanchion.backends.torch import fp8
from stanchion.backends.torch.rows import activate, gate

EXPANDED_VALUES = 1 << 26  # of quantised or gathered weights, at a time
DENSE_ROWS = 128  # up to which a matmul takes no longer than reading its weights

Index = slice | Tensor


def multiply(x: Tensor, matrices: Matrices, which: Tensor | None = None) -> Tensor:
    """[tiles, rows, inputs] to float32 sums. Tile t takes matrix `which[t]`, or matrix t."""
    stored, inputs = matrices.values.shape[1], matrices.inputs
    is_copied = which is not None or not matrices.format.is_float
    rows = max(1, EXPANDED_VALUES // inputs) if is_copied else stored
    step = max(1, rows // stored) if is_copied else len(x)
    results = []
    for first in range(0, len(x), step):
        tiles = slice(first, first + step)
        own = tiles if which is None else which[tiles]
        runs = (slice(at, at + rows) for at in range(0, stored, rows))
        pieces = (x[tiles] @ expand(matrices, own, run, x.dtype).mT for run in runs)
        out = torch.cat([*pieces], 2).float()
        results.append(out if matrices.bias is None else out + matrices.bias[own, None])
    return torch.cat(results)


def finish(sums: Tensor, matrices: Matrices, deltas: Deltas | None) -> Tensor:
    """[rows, matrices or chosen, stored rows] to outputs."""
    if deltas is not None:
        sums = torch.where(deltas.slots[:, None, None] < 0, sums, sums + deltas.values)
    return (gate if matrices.gated else activate)(sums, matrices.activation)


def multiply_experts(x: Tensor, routes: Tensor, experts: Matrices) -> Tensor:
    """Puts each (row, chosen expert) pair in a tile of that expert."""
    rows, chosen, count = len(x), routes.shape[1] // 2, len(experts.values)
    if not rows:
        return routes.new_empty((0, chosen, experts.values.shape[1]))
    indexes = routes[:, :chosen].long().flatten().clamp(min=0)
    if len(indexes) < count:
        height, which, places = 1, indexes, torch.arange(len(indexes), device=x.device)
    elif rows <= DENSE_ROWS:  # every expert gets a place for every row, and none is copied
        pairs = torch.arange(len(indexes), device=x.device)
        height, which, places = rows, None, indexes * rows + pairs // chosen
    else:
        height = -(-len(indexes) // count)
        which, places = _sort_into_tiles(indexes, count, height)
    tiles = x.new_zeros(((count if which is None else len(which)) * height, experts.inputs))
    tiles[places] = x.expand(rows, chosen, -1).flatten(0, 1)
    out = multiply(tiles.view(-1, height, experts.inputs), experts, which)
    return out.flatten(0, 1)[places].view(rows, chosen, -1)


def _sort_into_tiles(indexes: Tensor, count: int, height: int) -> tuple[Tensor, Tensor]:
    """Each tile's expert, and each pair's place. An expert leaves at most one tile part empty."""
    counts = indexes.new_zeros(count).scatter_add(0, indexes, torch.ones_like(indexes))
    tiles = (counts + height - 1) // height
    ends, padding = tiles.cumsum(0), tiles * height - counts
    order, pairs = indexes.float().argsort(stable=True), torch.ones_like(indexes).cumsum(0) - 1
    places = pairs.scatter(0, order, pairs) + (padding.cumsum(0) - padding)[indexes]
    every = torch.arange(len(indexes) // height + count, device=indexes.device)
    return (every[:, None] >= ends).sum(1).clamp(max=count - 1), places


def expand(matrices: Matrices, which: Index, rows: Index, dtype: torch.dtype) -> Tensor:
    """Some rows of some matrices, as floats. At most one of the indexes is a tensor.

    A decode's time goes on these copies, so they are narrow and changed in place. Every level is
    exact in 16 bits, so a weight is still rounded only once.
    """
    values, format, zeros = matrices.values[which, rows], matrices.format, matrices.zeros
    if matrices.scales is None:
        return values.to(dtype)
    if matrices.is_packed:
        values = torch.stack([values & 15, values // 16], -1).flatten(2)
    levels = fp8.decode(values, format.kind, dtype) if zeros is None else values.to(dtype)
    if spare := -levels.shape[2] % format.group:
        levels = torch.nn.functional.pad(levels, (0, spare))
    levels = torch.unflatten(levels, 2, (-1, format.group))
    if zeros is not None:
        levels -= zeros.mT[which, rows][..., None]
    scales = matrices.scales.mT[which, rows]
    if matrices.factors is not None:
        scales = fp8.decode(scales, format) * matrices.factors[which, rows][..., None]
    return levels.mul_(scales[..., None]).flatten(2)[..., : matrices.inputs]
