"""Paged attention and the indexer, over a block of keys at a time.

Letters: t tile, r row, h KV head, g query head in its group, k key, d dimension.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from stanchion.backends.device.batch import Batch
from stanchion.backends.device.layers import FP8, AttentionLayer, KeyLayer, Rotary
from stanchion.backends.device.tiles import SPANS
from stanchion.backends.device.weights import NormWeights
from stanchion.backends.torch import fp8
from stanchion.backends.torch.rows import normalise
from stanchion.backends.torch.tiles import Stack, stacks

TILE_ROWS = 256
BLOCK_VALUES = 1 << 25  # scores and gathered keys held at once
NO_PEAK = -1e30  # finite, so that a block with no visible key gives zeros and not NaN


def store_keys(keys: Tensor, layer: KeyLayer, batch: Batch) -> None:
    turns = _turns(layer.rotary, batch)
    _write(layer.keys, _rotate(_normalise(keys, layer.key_norm), turns, layer.rotary), layer, batch)


def store_values(values: Tensor, layer: AttentionLayer, batch: Batch) -> None:
    _write(layer.values, _normalise(values, layer.value_norm), layer, batch)


def attend(
    queries: Tensor,
    layer: AttentionLayer,
    batch: Batch,
    dtype: torch.dtype,
    selection: Tensor | None,
) -> Tensor:
    rotated = _rotate_queries(queries, layer, batch)
    shape = len(queries) + 1, queries.shape[1], layer.values.shape[2]
    out = queries.new_empty(shape, dtype=dtype)
    for stack in stacks(batch.tiles[layer.tiling]):
        stack.scatter(_attend_stack(rotated, stack, layer, batch, selection), out)
    return out[:-1]


def _attend_stack(
    rotated: list[Tensor],
    stack: Stack,
    layer: AttentionLayer,
    batch: Batch,
    selection: Tensor | None,
) -> Tensor:
    rows, (_, kv_heads, key_size) = stack.rows, layer.keys.shape
    chunk, window = layer.tiling.chunk, layer.tiling.window
    queries = [torch.unflatten(q[rows], 2, (kv_heads, -1)) for q in rotated]
    positions = batch.positions[rows].long()[:, :, None, None, None]
    last_seen = positions + batch.joined_after[rows].view_as(positions) * layer.tiling.joins
    mixed = queries[0].new_zeros((*queries[0].shape[:-1], layer.values.shape[2]))
    total = torch.zeros_like(mixed[..., :1])
    peak = total + NO_PEAK
    if layer.sinks is not None:
        peak, total = total + layer.sinks.view(kv_heads, -1, 1), total + 1
    for places, read in _blocks(stack, total.numel() + 2 * len(rows) * kv_heads * key_size):
        is_past_end, places = (places > read)[:, None, None, None], places[:, None, None, None]
        if selection is not None:
            read = selection[rows, read].long().clamp(min=0).minimum(positions[:, :, 0, 0, 0])
        slots = batch.tables[layer.group].find(rows[:, :1], read)
        keys = _read(layer.keys, slots)
        scores = torch.einsum("trhgd,tkhd->trhgk", queries[0], keys)
        for apart, turned in enumerate(queries[1:], 1):
            is_apart = positions // chunk - places // chunk >= apart
            scores = torch.where(is_apart, torch.einsum("trhgd,tkhd->trhgk", turned, keys), scores)
        is_hidden = is_past_end | (places > last_seen) | (places <= positions - window)
        scores = (scores * layer.scales[positions]).masked_fill(is_hidden, -torch.inf)
        before, peak = peak, peak.maximum(scores.amax(-1, keepdim=True))
        weights, fade = (scores - peak).exp(), (before - peak).exp()
        total = total * fade + weights.sum(-1, keepdim=True)
        values = _read(layer.values, slots)
        mixed = mixed * fade + torch.einsum("trhgk,tkhd->trhgd", weights, values)
    return (mixed / total).flatten(2, 3)


def select(queries: Tensor, weights: Tensor, layer: KeyLayer, batch: Batch, top: int) -> Tensor:
    """Keeps the best so far in the order of their positions, so a stable sort breaks the ties."""
    (rotated,), out = (
        _rotate_queries(queries, layer, batch),
        queries.new_empty(len(queries) + 1, top),
    )
    for stack in stacks(batch.tiles[SPANS]):
        rows, positions = stack.rows, batch.positions[stack.rows][..., None]
        own_queries, own_weights = rotated[rows], weights[rows][..., None]
        best, kept = queries.new_empty((2, *rows.shape, 0))
        for places, read in _blocks(stack, own_weights.numel() + len(rows) * queries.shape[2]):
            keys = _read(layer.keys, batch.tables[layer.group].find(rows[:, :1], read))
            products = torch.einsum("trgd,tkd->trgk", own_queries, keys[:, :, 0])
            scores = (products.relu() * own_weights).sum(2).nan_to_num() + 0.0  # -0 ties with 0
            scores = scores.masked_fill(places[:, None] > positions, -torch.inf)
            best = torch.cat([best, scores], 2)
            kept = torch.cat([kept, places[:, None].float().expand_as(scores)], 2)
            winners = best.sort(descending=True, stable=True).indices[..., :top]
            winners = winners.float().sort().values.long()
            best, kept = best.gather(2, winners), kept.gather(2, winners)
        kept = kept.masked_fill(kept > positions, -1)
        stack.scatter(torch.nn.functional.pad(kept, (0, top - kept.shape[2]), value=-1), out)
    return out[:-1]


def _blocks(stack: Stack, values_for_a_key: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The places of each tile's next keys, and those to read for them.

    Past its end a tile reads its last key again: a slot that was never written may hold NaN.
    """
    block = max(16, BLOCK_VALUES // values_for_a_key)
    for first in range(0, stack.most_keys, block):
        end = min(stack.most_keys, first + block)
        places = stack.first_keys + torch.arange(first, end, device=stack.rows.device)
        yield places, places.minimum(stack.end_keys - 1)


def _write(cache: Tensor, x: Tensor, layer: KeyLayer, batch: Batch) -> None:
    stored = fp8.encode(x) if cache.dtype == FP8 else x.to(cache.dtype)
    cache[batch.tables[layer.group].slots.long()] = stored


def _read(cache: Tensor, slots: Tensor) -> Tensor:
    return fp8.decode(cache[slots], "fp8") if cache.dtype == FP8 else cache[slots].float()


def _normalise(x: Tensor, norm: NormWeights | None) -> Tensor:
    if norm is None:
        return x
    width = len(norm.weight)
    return torch.cat([normalise(x[..., :width], norm), x[..., width:]], -1)


def _rotate_queries(queries: Tensor, layer: KeyLayer, batch: Batch) -> list[Tensor]:
    queries, rotary = _normalise(queries, layer.query_norm), layer.rotary
    within = _turns(rotary, batch)
    turns = [within, within + rotary.chunk, torch.full_like(within, 2 * rotary.chunk - 1)]
    return [_rotate(queries, turn, rotary) for turn in turns[: rotary.distances]]


def _turns(rotary: Rotary, batch: Batch) -> Tensor:
    """[rows, pairs], or [rows, 1] if every pair turns alike."""
    turns = batch.positions[:, None] if rotary.axes is None else batch.coordinates[:, rotary.axes]
    return turns.long() % rotary.chunk


def _rotate(x: Tensor, turns: Tensor, rotary: Rotary) -> Tensor:
    """The pairs come out in two halves, which is the same for queries and keys."""
    end = rotary.first + 2 * rotary.table.shape[2]
    before, turned, after = x.tensor_split([rotary.first, end], -1)
    a, b = (
        (turned[..., ::2], turned[..., 1::2]) if rotary.interleaved else turned.tensor_split(2, -1)
    )
    turns = turns.clamp(max=len(rotary.table) - 1)[:, None].expand(-1, *rotary.table.shape[1:])
    cos, sin = rotary.table.gather(0, turns)[:, :, None].unbind(1)
    return torch.cat([before, a * cos - b * sin, b * cos + a * sin, after], -1)
