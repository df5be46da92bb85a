"""Makes each attention layer's cache and tables on the device."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from stanchion.ops.protocol import Attention, DualChunk, LatentAttention, Rope
from stanchion.ops.rotations import rotated_positions, rotation_table, score_scales
from stanchion.ops.tensors.batch import Tiling
from stanchion.ops.tensors.kernels import AttentionLayer, Kernels
from stanchion.ops.tensors.weights import Weights
from stanchion.types.config import CacheShape


def make_layers(
    attentions: Sequence[Attention | LatentAttention],
    cache: CacheShape,
    weights: Weights,
    kernels: Kernels,
) -> list[AttentionLayer]:
    device, length = weights.device, cache.max_length

    @functools.cache
    def rotations(rope: Rope, dual_chunk: DualChunk | None) -> Tensor:
        table = rotation_table(rope, rotated_positions(dual_chunk, length))
        return torch.from_numpy(table).to(device)

    @functools.cache
    def scales(scale: float, dual_chunk: DualChunk | None) -> Tensor:
        return torch.from_numpy(score_scales(scale, dual_chunk, length)).to(device)

    def entries(heads: int, size: int) -> Tensor:
        shape = cache.pages * cache.page_size, heads, size
        return torch.empty(shape, dtype=weights.dtype, device=device)

    def make(attention: Attention | LatentAttention) -> AttentionLayer:
        if isinstance(attention, Attention):
            keys, values = (entries(attention.kv_heads, attention.head_size) for _ in range(2))
            window, dual_chunk = attention.window, attention.dual_chunk
            norms = attention.query_norm, attention.key_norm
        else:
            keys = entries(1, attention.latent_size + attention.rope.width)
            values, window, dual_chunk = keys[..., : attention.latent_size], None, None
            norms = None, attention.latent_norm
        query_norm, key_norm = (None if norm is None else weights.norm(norm) for norm in norms)
        height, partials = kernels.tile_limits(attention.heads // keys.shape[1], keys.shape[2])
        chunk = dual_chunk.length if dual_chunk else length
        return AttentionLayer(
            keys,
            values,
            rotations(attention.rope, dual_chunk),
            scales(attention.scale, dual_chunk),
            attention.rope.interleaved,
            query_norm,
            key_norm,
            Tiling(height, partials, min(window or length, length), chunk),
        )

    return [make(attention) for attention in attentions]
