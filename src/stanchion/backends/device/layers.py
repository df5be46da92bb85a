"""What the kernel of an op with a cache is given: that cache, its weights and its tables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stanchion import ops
from stanchion.backends.device.tiles import SPANS, UNBOUNDED, Tiling
from stanchion.backends.device.weights import NormWeights, Weights
from stanchion.backends.rotations import rotated_positions, rotation_table, score_scales
from stanchion.types.cache import CacheShape

FP8 = torch.uint8  # as a cache's type: e4m3 bits, since not every device has a type for them

# For this many query heads to a KV head, and these sizes of a key and a value: a Tiling's height
# and partials.
TileLimits = Callable[[int, int, int], tuple[int, int]]


class Rotary(NamedTuple):
    table: Tensor  # [positions, cosines and sines, pairs]; there may be no pairs
    first: int  # of a head's dimensions that turn
    interleaved: bool
    chunk: int  # positions start again at its multiples
    distances: int  # a query is rotated once for each distance in chunks: none, one, and more
    axes: Tensor | None  # for each pair, the coordinate that turns it in place of the position


@dataclass(frozen=True, slots=True)
class KeyLayer:
    """An indexer's. A norm covers the start of a head, and comes before the rotation."""

    group: int  # of the cache
    keys: Tensor  # [slots, KV heads, key size]
    rotary: Rotary
    query_norm: NormWeights | None
    key_norm: NormWeights | None


@dataclass(frozen=True, slots=True)
class AttentionLayer(KeyLayer):
    values: Tensor  # [slots, KV heads, value size]; in latent attention, the start of `keys`
    value_norm: NormWeights | None
    scales: Tensor  # of the scores, by the query's position
    sinks: Tensor | None
    tiling: Tiling


@dataclass(frozen=True, slots=True)
class ConvolutionLayer:
    group: int
    rows: Tensor  # [slots, channels]
    taps: Tensor  # [channels, kernel]
    bias: Tensor | None
    activation: ops.Activation | None


@dataclass(frozen=True, slots=True)
class ScanLayer:
    op: ops.Scan
    group: int
    states: Tensor  # [pages, heads, value size, key size], before each page's first row
    keys: Tensor  # [slots, key heads, key size]
    updates: Tensor  # [slots, heads, value size]
    log_decays: Tensor  # [slots, heads]
    log_rate: Tensor
    step_bias: Tensor
    skip: Tensor | None


class Layers:
    """Makes layers. Ops that name one cache share it, and equal tables are made once.

    A recurrent cache has one page more than its group, for a kernel to write in place of NO_PAGE.
    """

    def __init__(
        self, cache: CacheShape, cache_type: torch.dtype, weights: Weights, limits: TileLimits
    ) -> None:
        self._shape, self._cache_type = cache, cache_type
        self._weights, self._limits = weights, limits
        self._tables: dict[object, Tensor] = {}
        self.caches: dict[tuple[str, str], Tensor] = {}  # by name and part
        self.by_group: list[list[Tensor]] = [[] for _ in cache.groups]  # the same caches
        self.tilings: dict[Tiling, None] = {}  # as an ordered set
        self.coordinate_bound = UNBOUNDED

    def attention(self, op: ops.Attention) -> AttentionLayer:
        keys, values = (self._rows(op.cache, part, op.kv_heads, op.head_size) for part in "kv")
        rotary = self._rotary(op.rope, 0, op.dual_chunk)
        height, partials = self._limits(op.heads // op.kv_heads, op.head_size, op.head_size)
        tiling = Tiling(height, partials, op.window or UNBOUNDED, rotary.chunk, joins=op.joins)
        return AttentionLayer(
            self._group(op.cache),
            keys,
            rotary,
            self._norm(op.query_norm),
            self._norm(op.key_norm),
            values,
            self._norm(op.value_norm),
            self._scales(op.scale, op.dual_chunk),
            self._weights.optional(op.sinks),
            self._use(tiling),
        )

    def latent(self, op: ops.LatentAttention, selected: int | None) -> AttentionLayer:
        keys = self._rows(op.cache, "k", 1, op.cache.row_values)
        height, partials = self._limits(op.heads, op.cache.row_values, op.latent_size)
        # Rows with a selection have no keys in common.
        tiling = Tiling(1, partials, selected=selected) if selected else Tiling(height, partials)
        return AttentionLayer(
            self._group(op.cache),
            keys,
            self._rotary(op.rope, op.latent_size),
            None,
            self._norm(op.latent_norm),
            keys[..., : op.latent_size],
            None,
            self._scales(op.scale),
            None,
            self._use(tiling),
        )

    def indexer(self, op: ops.Indexer) -> KeyLayer:
        self._use(SPANS)
        keys, rotary = self._rows(op.cache, "k", 1, op.head_size), self._rotary(op.rope, 0)
        return KeyLayer(self._group(op.cache), keys, rotary, None, self._norm(op.key_norm))

    def convolution(self, op: ops.Convolve) -> ConvolutionLayer:
        return ConvolutionLayer(
            self._group(op.cache),
            self._rows(op.cache, "x", op.channels),
            self._weights.vector(op.taps).view(op.channels, op.kernel),
            self._weights.optional(op.bias),
            op.activation,
        )

    def scan(self, op: ops.Scan) -> ScanLayer:
        self._use(SPANS)
        return ScanLayer(
            op,
            self._group(op.cache),
            self._pages(op.cache, "state", op.heads, op.value_size, op.key_size),
            self._rows(op.cache, "k", op.key_heads, op.key_size),
            self._rows(op.cache, "u", op.heads, op.value_size),
            self._rows(op.cache, "decay", op.heads),
            self._weights.vector(op.log_rate),
            self._weights.vector(op.step_bias),
            self._weights.optional(op.skip),
        )

    def _group(self, cache: ops.Cache) -> int:
        return self._shape.group_index(cache.reach, cache.is_recurrent)

    def _rows(self, cache: ops.Cache, part: str, *row: int) -> Tensor:
        size = self._shape.groups[self._group(cache)].page_size
        return self._pages(cache, part, size, *row).flatten(0, 1)

    def _pages(self, cache: ops.Cache, part: str, *page: int) -> Tensor:
        if (cache.name, part) not in self.caches:
            shape = self._shape.pages[self._group(cache)] + cache.is_recurrent, *page
            dtype = torch.float32 if cache.is_recurrent else self._cache_type
            memory = torch.empty(shape, dtype=dtype, device=self._weights.device)
            self.caches[cache.name, part] = memory
            self.by_group[self._group(cache)].append(memory)
        return self.caches[cache.name, part]

    def _norm(self, norm: ops.Norm | None) -> NormWeights | None:
        assert norm is None or norm.groups == 1
        return None if norm is None else self._weights.norm(norm)

    def _use(self, tiling: Tiling) -> Tiling:
        self.tilings[tiling] = None
        return tiling

    def _rotary(self, rope: ops.Rope, first: int, dual: ops.DualChunk | None = None) -> Rotary:
        length = self._shape.max_length
        if (rope, dual) not in self._tables:
            table = rotation_table(rope, rotated_positions(dual, length))
            self._tables[rope, dual] = torch.from_numpy(table).to(self._weights.device)
        chunk = dual.length if dual else UNBOUNDED
        distances = min(3, -(-length // chunk))
        axes = None
        if rope.axes:
            axes = torch.tensor(rope.axes).int().to(self._weights.device)
            self.coordinate_bound = length
        return Rotary(self._tables[rope, dual], first, rope.interleaved, chunk, distances, axes)

    def _scales(self, scale: ops.ScoreScale, dual: ops.DualChunk | None = None) -> Tensor:
        if (scale, dual) not in self._tables:
            table = score_scales(scale, dual, self._shape.max_length)
            self._tables[scale, dual] = torch.from_numpy(table).to(self._weights.device)
        return self._tables[scale, dual]
