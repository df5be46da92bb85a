"""The op protocol on tensors: finds each op's weights and cache, and calls its kernel."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stanchion.ops.protocol import Attention, LatentAttention, Linear, Norm, Router, Transfer
from stanchion.ops.tensors.batch import Batch
from stanchion.ops.tensors.kernels import AttentionLayer, Kernels
from stanchion.ops.tensors.weights import Weights


class TensorOps:
    """For one pass. `tokens` has one for each row, with those that the batch awaits filled in."""

    def __init__(
        self,
        kernels: Kernels,
        weights: Weights,
        layers: Sequence[AttentionLayer],
        batch: Batch,
        tokens: Tensor,
        on_progress: Callable[[], None],
    ) -> None:
        self._kernels, self._weights, self._on_progress = kernels, weights, on_progress
        self._layers, self._batch, self._tokens = iter(layers), batch, tokens

    def _narrow(self, x: Tensor) -> Tensor:
        """A matmul's input. Most are narrow already, or were before they were exchanged."""
        self._on_progress()  # the kernel may have to be compiled first
        return x.to(self._weights.dtype)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._kernels.norm(x, self._weights.norm(norm))

    def linear(self, x: Tensor, linear: Linear, residual: Tensor | None = None) -> Tensor:
        added = None if residual is None else residual[:, None]
        matrix = self._weights.linear(linear)
        return self._kernels.linear(self._narrow(x)[:, None], matrix, added)[:, 0]

    def route(self, logits: Tensor, router: Router) -> Tensor:
        bias = self._weights.vector(router.bias) if router.bias else None
        return self._kernels.route(logits, router, bias)

    def expert_linear(self, x: Tensor, routes: Tensor, experts: tuple[Linear, ...]) -> Tensor:
        return self._experts(x, routes, experts).flatten(1)

    def mix_experts(
        self, hidden: Tensor, routes: Tensor, experts: tuple[Linear, ...], residual: Tensor
    ) -> Tensor:
        return self._kernels.mix(self._experts(hidden, routes, experts), routes, residual)

    def _experts(self, x: Tensor, routes: Tensor, experts: tuple[Linear, ...]) -> Tensor:
        slots = torch.unflatten(self._narrow(x), 1, (-1, experts[0].inputs))
        return self._kernels.expert_linear(slots, routes, self._weights.experts(experts))

    def exchange(self, transfer: Transfer, x: Tensor | None, width: int) -> Tensor:
        out = self._tokens.new_empty((len(self._tokens), width), dtype=torch.float32)
        transfer(None if x is None else x.contiguous(), out)
        return out

    def embed(self, table: Linear) -> Tensor:
        (part,), matrix = table.parts, self._weights.linear(table)
        if len(part.rows) == part.outputs:
            return self._kernels.embed(self._tokens, matrix)
        ids = self._tokens - part.rows.start
        is_absent = (ids < 0) | (ids >= len(part.rows))
        rows = self._kernels.embed(ids.masked_fill(is_absent, 0), matrix)
        return rows.masked_fill(is_absent[:, None], 0)

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        counts = [attention.heads, attention.kv_heads, attention.kv_heads]
        heads = torch.unflatten(qkv, 1, (-1, attention.head_size))
        queries, keys, values = torch.split(heads, counts, 1)
        layer = next(self._layers)
        return self._kernels.attend(queries, keys, values, layer, self._batch).flatten(1)

    def attend_latent(self, queries: Tensor, latent: Tensor, attention: LatentAttention) -> Tensor:
        absorb, emit = self._weights.latent(attention)
        heads, plain = torch.unflatten(queries, 1, (attention.heads, -1)), attention.plain_size
        absorbed = self._kernels.linear(self._narrow(heads[..., :plain]), absorb)
        whole = torch.cat([absorbed, heads[..., plain:]], 2)
        mixed = self._kernels.attend(whole, latent[:, None], None, next(self._layers), self._batch)
        return self._kernels.linear(mixed, emit).flatten(1)
