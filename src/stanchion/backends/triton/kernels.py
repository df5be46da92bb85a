"""The `triton` back end."""

from functools import lru_cache

import torch
import triton
from torch import Tensor

from stanchion.backends.device.batch import Batch
from stanchion.backends.device.kernels import Deltas, DrawSettings, Penalties, Picks
from stanchion.backends.device.layers import AttentionLayer, ConvolutionLayer, KeyLayer, ScanLayer
from stanchion.backends.device.weights import Matrices, NormWeights
from stanchion.backends.triton import (
    attention,
    indexer,
    interpreter,
    matmul,
    pooling,
    recurrent,
    routing,
    rows,
    sampling,
)
from stanchion.backends.triton.chip import Chip
from stanchion.backends.triton.penalties import penalise
from stanchion.backends.triton.rotation import rotate_and_store
from stanchion.ops import Router, Scale
from stanchion.types.errors import StartupError


class TritonKernels:
    keeps_bits = True
    reads_tiles_on_host = False

    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip | None = None) -> None:
        self._chip, self._dtype = chip or Chip.of(device), dtype
        # The adapters' routes for single matrices and for heads serve a whole pass. A layer's
        # routes, to its experts and to their adapters, serve both its matmuls.
        self._sort_pairs = lru_cache(maxsize=4)(routing.sort_pairs)
        if triton.knobs.runtime.interpret:
            if dtype == torch.bfloat16:
                raise StartupError("Triton's interpreter lacks bfloat16; use another --dtype")
            interpreter.mend()

    def tile_limits(self, group: int, key_size: int, value_size: int) -> tuple[int, int]:
        lanes, _ = attention.tile_shape(self._chip, key_size, value_size, self._dtype)
        return max(1, lanes // group), attention.PARTIALS

    def embed(self, ids: Tensor, table: Matrices) -> Tensor:
        return rows.embed(self._chip, ids, table)

    def norm(self, x: Tensor, norm: NormWeights, dtype: torch.dtype) -> Tensor:
        return rows.normalise(x, norm, dtype)

    def scale(self, x: Tensor, op: Scale, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
        return rows.scale(x, op, weight, dtype)

    def linear(
        self,
        x: Tensor,
        matrices: Matrices,
        dtype: torch.dtype,
        residual: Tensor | None = None,
        deltas: Deltas | None = None,
    ) -> Tensor:
        added = None if residual is None else residual.contiguous()
        return matmul.multiply(self._chip, x, matrices, dtype, added, deltas)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        layer: AttentionLayer,
        batch: Batch,
        dtype: torch.dtype,
        selection: Tensor | None = None,
    ) -> Tensor:
        rotated = rotate_and_store(queries, keys, values, layer, batch, self._dtype)
        return attention.attend(self._chip, rotated, layer, batch, dtype, selection)

    def select(
        self,
        queries: Tensor,
        keys: Tensor,
        weights: Tensor,
        layer: KeyLayer,
        batch: Batch,
        top: int,
    ) -> Tensor:
        rotated = rotate_and_store(queries, keys, None, layer, batch, self._dtype)
        return indexer.select(self._chip, rotated, weights, layer, batch, top)

    def average(self, x: Tensor, batch: Batch) -> Tensor:
        return pooling.average(x, batch)

    def convolve(self, x: Tensor, layer: ConvolutionLayer, batch: Batch) -> Tensor:
        return recurrent.convolve(x, layer, batch)

    def scan(self, qkv: Tensor, gates: Tensor, layer: ScanLayer, batch: Batch) -> Tensor:
        return recurrent.scan(self._chip, qkv, gates, layer, batch)

    def route(
        self, logits: Tensor, router: Router, bias: Tensor | None, scales: Tensor | None
    ) -> Tensor:
        return routing.route(logits, router, bias, scales)

    def expert_linear(
        self,
        x: Tensor,
        routes: Tensor,
        experts: Matrices,
        dtype: torch.dtype,
        deltas: Deltas | None = None,
    ) -> Tensor:
        tiles = self._sort_pairs(routes, len(experts.values), self._dtype)
        return matmul.multiply(self._chip, x, experts, dtype, deltas=deltas, routing=tiles)

    def mix(self, outputs: Tensor, routes: Tensor, residual: Tensor | None) -> Tensor:
        return routing.mix(outputs, routes, residual)

    def penalise(self, scores: Tensor, penalties: Penalties) -> Tensor:
        return penalise(scores.contiguous(), penalties)

    def pick(
        self, logits: Tensor, scores: Tensor, settings: DrawSettings, sampled: Tensor
    ) -> Picks:
        return sampling.pick(logits.contiguous(), scores.contiguous(), settings)
