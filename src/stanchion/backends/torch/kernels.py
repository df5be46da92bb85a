"""The `torch` back end. PyTorch picks each reduction's order from the shapes, so bits can vary."""

import torch
from torch import Tensor

from stanchion.backends.device.batch import Batch
from stanchion.backends.device.kernels import Deltas, DrawSettings, Penalties, Picks
from stanchion.backends.device.layers import AttentionLayer, ConvolutionLayer, KeyLayer, ScanLayer
from stanchion.backends.device.weights import Matrices, NormWeights
from stanchion.backends.torch import attention, matmul, recurrent, sampling
from stanchion.backends.torch.penalties import penalise
from stanchion.backends.torch.rows import activate, normalise
from stanchion.ops import Router, Scale


class TorchKernels:
    keeps_bits = False
    reads_tiles_on_host = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        if device.type == "npu":
            # A tensor in one of the chip's own layouts takes operators that no graph can hold.
            torch.get_device_module(device).config.allow_internal_format = False

    def tile_limits(self, group: int, key_size: int, value_size: int) -> tuple[int, int]:
        return attention.TILE_ROWS, 0

    def embed(self, ids: Tensor, table: Matrices) -> Tensor:
        return matmul.expand(table, slice(1), ids.long(), torch.float32)[0]

    def norm(self, x: Tensor, norm: NormWeights, dtype: torch.dtype) -> Tensor:
        return normalise(x, norm).to(dtype)

    def scale(self, x: Tensor, op: Scale, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
        x = x * op.factor
        return activate(x if weight is None else x * weight, op.activation).to(dtype)

    def linear(
        self,
        x: Tensor,
        matrices: Matrices,
        dtype: torch.dtype,
        residual: Tensor | None = None,
        deltas: Deltas | None = None,
    ) -> Tensor:
        sums = matmul.multiply(x.transpose(0, 1), matrices).transpose(0, 1)
        out = matmul.finish(sums, matrices, deltas)
        return (out if residual is None else out + residual).to(dtype)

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
        if keys is not None:
            attention.store_keys(keys, layer, batch)
        if values is not None:
            attention.store_values(values, layer, batch)
        return attention.attend(queries, layer, batch, dtype, selection)

    def select(
        self,
        queries: Tensor,
        keys: Tensor,
        weights: Tensor,
        layer: KeyLayer,
        batch: Batch,
        top: int,
    ) -> Tensor:
        attention.store_keys(keys, layer, batch)
        return attention.select(queries, weights, layer, batch, top)

    def average(self, x: Tensor, batch: Batch) -> Tensor:
        firsts = torch.arange(len(x), device=x.device) - batch.joined_before
        sums = torch.zeros_like(x).index_add_(0, firsts, x)
        return sums[firsts] / (batch.joined_before + 1 + batch.joined_after)[:, None]

    def convolve(self, x: Tensor, layer: ConvolutionLayer, batch: Batch) -> Tensor:
        return recurrent.convolve(x, layer, batch)

    def scan(self, qkv: Tensor, gates: Tensor, layer: ScanLayer, batch: Batch) -> Tensor:
        return recurrent.scan(qkv, gates, layer, batch)

    def route(
        self, logits: Tensor, router: Router, bias: Tensor | None, scales: Tensor | None
    ) -> Tensor:
        scores = logits.sigmoid() if router.scoring == "sigmoid" else logits.softmax(-1)
        groups = torch.unflatten(scores if bias is None else scores + bias, 1, (router.groups, -1))
        group_scores = groups.topk(router.group_top).values.sum(-1)
        kept = _best(group_scores, router.chosen_groups)
        is_closed = torch.ones_like(group_scores).scatter(1, kept, 0).bool()
        candidates = groups.masked_fill(is_closed[..., None], -torch.inf).flatten(1)
        chosen = _best(candidates, router.chosen).float().sort().values
        weights = scores.gather(1, chosen.long())
        if router.normalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if scales is not None:
            weights = weights * scales[chosen.long()]
        return torch.cat([chosen, weights * router.scale], 1)

    def expert_linear(
        self,
        x: Tensor,
        routes: Tensor,
        experts: Matrices,
        dtype: torch.dtype,
        deltas: Deltas | None = None,
    ) -> Tensor:
        return matmul.finish(matmul.multiply_experts(x, routes, experts), experts, deltas).to(dtype)

    def mix(self, outputs: Tensor, routes: Tensor, residual: Tensor | None) -> Tensor:
        mixed = (outputs * routes[:, outputs.shape[1] :, None]).sum(1)
        return mixed if residual is None else mixed + residual

    def penalise(self, scores: Tensor, penalties: Penalties) -> Tensor:
        return penalise(scores, penalties)

    def pick(
        self, logits: Tensor, scores: Tensor, settings: DrawSettings, sampled: Tensor
    ) -> Picks:
        return sampling.pick(logits, scores, settings, sampled)


def _best(values: Tensor, count: int) -> Tensor:
    """Ties go to the lower index."""
    return values.sort(descending=True, stable=True).indices[:, :count]
