"""The `torch` back end. PyTorch picks each reduction's order from the shapes, so bits can vary."""

import torch
from torch import Tensor

from stanchion.ops.formats import FP8_VALUES
from stanchion.ops.protocol import Router
from stanchion.ops.tensors.batch import Batch
from stanchion.ops.tensors.kernels import AttentionLayer, Picks, Settings
from stanchion.ops.tensors.weights import Matrices, NormWeights
from stanchion.ops.torch import attention, sampling
from stanchion.ops.torch.norm import normalise

EXPANDED_VALUES = 1 << 26  # of a quantised matrix, at a time


class TorchKernels:
    keeps_bits = False
    can_be_captured = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._fp8_values = torch.from_numpy(FP8_VALUES).to(device)  # not every device has the type

    def tile_limits(self, group: int, key_size: int) -> tuple[int, int]:
        return attention.TILE_ROWS, 0

    def embed(self, tokens: Tensor, table: Matrices) -> Tensor:
        return self._expand(table, 0, tokens.long()).float()

    def norm(self, x: Tensor, norm: NormWeights) -> Tensor:
        return normalise(x, norm).to(self.dtype)

    def linear(self, x: Tensor, matrices: Matrices, residual: Tensor | None = None) -> Tensor:
        if len(matrices.values) == 1:
            out = self._multiply(x[:, 0], matrices, 0)[:, None]
        else:  # one for each head: plain floats
            out = torch.einsum("rhi,hoi->rho", x, matrices.values).float()
        return out if residual is None else out + residual

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor | None,
        layer: AttentionLayer,
        batch: Batch,
    ) -> Tensor:
        attention.store(keys, values, layer, batch)
        return attention.attend(queries, layer, batch)

    def route(self, logits: Tensor, router: Router, bias: Tensor | None) -> Tensor:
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
        return torch.cat([chosen, weights * router.scale], 1)

    def expert_linear(self, x: Tensor, routes: Tensor, experts: Matrices) -> Tensor:
        rows, chosen = len(x), routes.shape[1] // 2
        indexes, pairs = routes[:, :chosen].flatten().sort()
        sources = x.flatten(0, 1)[pairs // (chosen // x.shape[1])]
        dtype = self.dtype if experts.gated else torch.float32
        out = x.new_empty((rows * chosen, experts.outputs), dtype=dtype)
        used, counts = torch.unique_consecutive(indexes.cpu(), return_counts=True)
        end = 0
        for expert, count in zip(used.tolist(), counts.tolist(), strict=True):
            own = slice(end, end := end + count)
            out[pairs[own]] = self._multiply(sources[own], experts, int(expert))
        return out.view(rows, chosen, experts.outputs)

    def mix(self, outputs: Tensor, routes: Tensor, residual: Tensor) -> Tensor:
        return (outputs * routes[:, outputs.shape[1] :, None]).sum(1) + residual

    def pick(self, logits: Tensor, scores: Tensor, settings: Settings) -> Picks:
        return sampling.pick(logits, scores, settings)

    def _multiply(self, x: Tensor, matrices: Matrices, index: int) -> Tensor:
        rows = max(1, matrices.values.shape[1])
        step = rows if matrices.scales is None else max(1, EXPANDED_VALUES // matrices.inputs)
        pieces = (self._expand(matrices, index, slice(r, r + step)) for r in range(0, rows, step))
        out = torch.cat([x @ piece.to(self.dtype).T for piece in pieces], 1).float()
        if matrices.bias is not None:
            out += matrices.bias[index]
        if not matrices.gated:
            return out
        gate, up = out.tensor_split(2, 1)
        return (torch.nn.functional.silu(gate) * up).to(self.dtype)

    def _expand(self, matrices: Matrices, index: int, rows: slice | Tensor) -> Tensor:
        """Some rows of one matrix, as floats."""
        values, format = matrices.values[index, rows], matrices.format
        if matrices.scales is None:
            return values
        if format.kind == "int4":
            values = torch.stack([values & 15, values // 16], -1).flatten(1)
        levels = self._fp8_values[values.int()] if format.kind == "fp8" else values.float()
        levels = torch.nn.functional.pad(levels, (0, -levels.shape[1] % format.group))
        levels = torch.unflatten(levels, 1, (-1, format.group))
        if matrices.zeros is not None:
            levels -= matrices.zeros[index].T[rows, :, None]
        levels *= matrices.scales[index].T[rows, :, None]
        return levels.flatten(1)[:, : matrices.inputs]


def _best(values: Tensor, count: int) -> Tensor:
    """Ties go to the lower index."""
    return values.sort(descending=True, stable=True).indices[:, :count]
