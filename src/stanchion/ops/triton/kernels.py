"""The `triton` back end."""

import torch
import triton
from torch import Tensor

from stanchion.ops.protocol import Router
from stanchion.ops.tensors.batch import Batch
from stanchion.ops.tensors.kernels import AttentionLayer, Picks, Settings
from stanchion.ops.tensors.weights import Matrices, NormWeights
from stanchion.ops.triton import attention, interpreter, matmul, rotation, routing, rows, sampling
from stanchion.ops.triton.chip import Chip
from stanchion.types.errors import StartupError


class TritonKernels:
    keeps_bits = True
    can_be_captured = True

    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip | None = None) -> None:
        self._chip, self._dtype = chip or Chip.of(device), dtype
        if triton.knobs.runtime.interpret:
            if dtype == torch.bfloat16:
                raise StartupError("Triton's interpreter lacks bfloat16; use another --dtype")
            interpreter.mend()

    def tile_limits(self, group: int, key_size: int) -> tuple[int, int]:
        lanes, _ = attention.tile_shape(self._chip, key_size, self._dtype)
        return max(1, lanes // group), attention.PARTIALS

    def embed(self, tokens: Tensor, table: Matrices) -> Tensor:
        return rows.embed(self._chip, tokens, table)

    def norm(self, x: Tensor, norm: NormWeights) -> Tensor:
        return rows.normalise(x, norm, self._dtype)

    def linear(self, x: Tensor, matrices: Matrices, residual: Tensor | None = None) -> Tensor:
        added = None if residual is None else residual.contiguous()
        return matmul.multiply(self._chip, x, matrices, added)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor | None,
        layer: AttentionLayer,
        batch: Batch,
    ) -> Tensor:
        rotated = rotation.rotate_and_store(queries, keys, values, layer, batch)
        return attention.attend(self._chip, rotated, layer, batch)

    def route(self, logits: Tensor, router: Router, bias: Tensor | None) -> Tensor:
        return routing.route(logits, router, bias)

    def expert_linear(self, x: Tensor, routes: Tensor, experts: Matrices) -> Tensor:
        tiles = routing.sort_pairs(routes, len(experts.values), self._dtype)
        return matmul.multiply(self._chip, x, experts, routing=tiles)

    def mix(self, outputs: Tensor, routes: Tensor, residual: Tensor) -> Tensor:
        return routing.mix(outputs, routes, residual)

    def pick(self, logits: Tensor, scores: Tensor, settings: Settings) -> Picks:
        return sampling.pick(logits.contiguous(), scores.contiguous(), settings)
