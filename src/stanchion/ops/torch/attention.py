"""Paged attention: tiles of like height run as one batch, over a block of keys at a time."""

import itertools

import torch
from torch import Tensor

from stanchion.ops.tensors.batch import Batch
from stanchion.ops.tensors.kernels import AttentionLayer
from stanchion.ops.tensors.weights import NormWeights
from stanchion.ops.torch.norm import normalise

TILE_ROWS = 256
BLOCK_VALUES = 1 << 25  # scores and gathered keys held at once
NO_PEAK = -1e30  # finite, so that a block with no visible key gives zeros and not NaN


def store(keys: Tensor, values: Tensor | None, layer: AttentionLayer, batch: Batch) -> None:
    slots, turns = batch.slots.long(), batch.positions.long() % layer.tiling.chunk
    layer.keys[slots] = _rotate(keys, layer.key_norm, turns, layer)
    if values is not None:
        layer.values[slots] = values.to(layer.values.dtype)


def attend(queries: Tensor, layer: AttentionLayer, batch: Batch) -> Tensor:
    chunk = layer.tiling.chunk
    within = batch.positions.long() % chunk
    turns = [within, within + chunk, torch.full_like(within, 2 * chunk - 1)]
    rotated = [_rotate(queries, layer.query_norm, t, layer) for t in turns[: layer.rotation_count]]
    # The row past the end takes what the padding of short tiles gives.
    out = layer.values.new_empty((len(queries) + 1, queries.shape[1], layer.values.shape[2]))
    table, end = batch.tiles[layer.tiling].table.long(), 0
    listed = batch.listed[layer.tiling]
    for _, run in itertools.groupby(listed, lambda tile: tile.rows.bit_length()):
        tiles = list(run)
        own = table[end : (end := end + len(tiles))]
        offsets = torch.arange(tiles[0].rows, device=own.device)
        is_real = offsets < own[:, 1:2]
        rows = own[:, :1] + offsets * is_real
        longest = max(tile.end_key - tile.first_key for tile in tiles)
        mixed = _attend_tiles(rotated, rows, own[:, 2:3], own[:, 3:4], longest, layer, batch)
        out[rows.masked_fill(~is_real, len(queries))] = mixed.to(out.dtype)
    return out[:-1]


def _attend_tiles(
    rotated: list[Tensor],
    rows: Tensor,
    first_keys: Tensor,
    end_keys: Tensor,
    longest: int,
    layer: AttentionLayer,
    batch: Batch,
) -> Tensor:
    """Letters: t tile, r row, h KV head, g query head in its group, k key, d dimension."""
    _, kv_heads, key_size = layer.keys.shape
    chunk, window, size = layer.tiling.chunk, layer.tiling.window, batch.page_size
    queries = [torch.unflatten(q[rows], 2, (kv_heads, -1)).float() for q in rotated]
    positions = batch.positions[rows].long()[:, :, None, None, None]
    page_lists = batch.page_lists[rows[:, :1]]
    mixed = queries[0].new_zeros((*queries[0].shape[:-1], layer.values.shape[2]))
    total = torch.zeros_like(mixed[..., :1])
    peak = total + NO_PEAK
    block = max(16, BLOCK_VALUES // (total.numel() + 2 * len(rows) * kv_heads * key_size))
    for first in range(0, longest, block):
        places = first_keys + torch.arange(first, min(longest, first + block), device=rows.device)
        # Past its end a tile reads its last key again: a slot that was never written may hold NaN.
        read = places.minimum(end_keys - 1)
        slots = batch.pages[page_lists + read // size].long() * size + read % size
        keys, places = layer.keys[slots].float(), places[:, None, None, None]
        scores = torch.einsum("trhgd,tkhd->trhgk", queries[0], keys)
        for apart, turned in enumerate(queries[1:], 1):
            is_apart = positions // chunk - places // chunk >= apart
            scores = torch.where(is_apart, torch.einsum("trhgd,tkhd->trhgk", turned, keys), scores)
        is_hidden = (places > positions) | (places <= positions - window)
        scores = (scores * layer.scales[positions]).masked_fill(is_hidden, -torch.inf)
        before, peak = peak, peak.maximum(scores.amax(-1, keepdim=True))
        weights, fade = (scores - peak).exp(), (before - peak).exp()
        total = total * fade + weights.sum(-1, keepdim=True)
        values = layer.values[slots].float()
        mixed = mixed * fade + torch.einsum("trhgk,tkhd->trhgd", weights, values)
    return (mixed / total).flatten(2, 3)


def _rotate(x: Tensor, norm: NormWeights | None, turns: Tensor, layer: AttentionLayer) -> Tensor:
    if norm is not None:
        width = len(norm.weight)
        x = torch.cat([normalise(x[..., :width], norm), x[..., width:]], -1)
    width = 2 * layer.rotations.shape[2]
    plain, turned = x[..., :-width], x[..., -width:]
    a, b = (turned[..., ::2], turned[..., 1::2]) if layer.interleaved else turned.chunk(2, -1)
    cos, sin = layer.rotations[turns.clamp(max=len(layer.rotations) - 1), :, None].unbind(1)
    return torch.cat([plain, a * cos - b * sin, b * cos + a * sin], -1).to(layer.keys.dtype)
