"""Loads weights onto a device. Quantised ones stay as small as they came."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stanchion import ops
from stanchion.backends.latent import head_matrices
from stanchion.backends.protocol import NONE_LENT
from stanchion.checkpoint.matrices import BFLOAT16, FLOAT32, Format, Slice
from stanchion.checkpoint.source import WeightSource
from stanchion.ops import Linear, costs

SCALE_TYPES = {"int4": torch.float16, "fp4": torch.uint8}  # the others' are float32


@dataclass(frozen=True, slots=True)
class Matrices:
    """A stack of matrices of one shape: a single one, a layer's experts, or one for each head.

    Floats have the activations' type. The other formats are as in `Slice`, but 4-bit values lie two
    to a byte, the earlier input in the low half.
    """

    format: Format
    inputs: int
    whole_outputs: int  # before any split over ranks
    values: Tensor  # [matrices, stored rows, inputs]
    scales: Tensor | None = None  # [matrices, groups, stored rows]
    zeros: Tensor | None = None  # like the scales; only integers have them
    factors: Tensor | None = None  # [matrices, stored rows], of the finished sums
    orders: Tensor | None = None  # [matrices, inputs]; a kernel's x is already in this order
    bias: Tensor | None = None  # [matrices, stored rows]
    activation: ops.Activation | None = None
    gated: bool = False

    @property
    def outputs(self) -> int:
        return self.values.shape[1] // (1 + self.gated)

    @property
    def bytes(self) -> int:
        tensors = self.values, self.scales, self.zeros, self.factors, self.orders, self.bias
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    @property
    def is_packed(self) -> bool:
        return self.format.kind in ("int4", "fp4")


@dataclass(frozen=True, slots=True)
class NormWeights:
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centred: bool = False
    groups: int = 1


class Weights:
    """Loads each weight once, when it is first asked for. `on_progress` follows every slice."""

    def __init__(
        self,
        source: WeightSource,
        device: torch.device,
        dtype: torch.dtype,
        on_progress: Callable[[], None],
        lent: Mapping[Linear, Matrices] = NONE_LENT,
    ) -> None:
        self._source, self.device, self.dtype = source, device, dtype
        self._on_progress, self._lent = on_progress, lent
        self.latent, self.norm = cache(self._load_latent), cache(self._load_norm)
        self.vector, self.experts = cache(self._load_vector), cache(self._load_linears)
        self.bytes = 0

    def load(self, calls: Sequence[ops.Call]) -> None:
        for norm in costs.weights(calls, ops.Norm):
            self.norm(norm)
        for vector in costs.weights(calls, ops.Vector):
            self.vector(vector)
        for call in calls:
            match call.op:
                case (Linear() as linear) | ops.Embed(table=linear):
                    self.linear(linear)
                case ops.LatentAttention() as attention:
                    self.latent(attention)
                case ops.ExpertLinear(experts=experts) | ops.MixExperts(experts=experts):
                    self.experts(experts)

    def optional(self, vector: ops.Vector | None) -> Tensor | None:
        return None if vector is None else self.vector(vector)

    def linear(self, linear: Linear) -> Matrices:
        return self._lent.get(linear) or self.experts((linear,))

    def zeros(self, count: int, rows: int, inputs: int, whole_outputs: int) -> Matrices:
        matrices = self._allocate(FLOAT32, count, rows, inputs, whole_outputs)
        matrices.values.zero_()
        return matrices

    def _load_latent(self, op: ops.LatentAttention) -> tuple[Matrices, Matrices]:
        """From each head's query to the latent, and from the latent to its value."""

        def stack(heads: list[Slice], outputs: int, inputs: int) -> Matrices:
            empty = self._allocate(FLOAT32, op.heads, outputs, inputs, outputs)
            return self._fill(empty, ([rows] for rows in heads))

        absorb, emit = head_matrices(self._source, op)
        latent = op.latent_size
        return stack(absorb, latent, op.plain_size), stack(emit, op.value_size, latent)

    def _load_norm(self, norm: ops.Norm) -> NormWeights:
        weight, bias = self._source.norm(norm)
        kept_bias = None if bias is None else self._keep(bias)
        return NormWeights(self._keep(weight), kept_bias, norm.epsilon, norm.centred, norm.groups)

    def _load_vector(self, vector: ops.Vector) -> Tensor:
        return self._keep(self._source.vector(vector))

    def _load_linears(self, linears: tuple[Linear, ...]) -> Matrices:
        first, formats = linears[0], {self._source.format(linear) for linear in linears}
        format = formats.pop() if len(formats) == 1 else FLOAT32
        shape = len(linears), first.stored_rows, first.inputs
        matrices = self._allocate(format, *shape, first.whole.outputs)
        matrices = self._fill(matrices, map(self._source.slices, linears))
        bias = self._stack([*map(self._source.bias, linears)], np.zeros(shape[1], np.float32))
        return replace(matrices, bias=bias, activation=first.activation, gated=first.gated)

    def _allocate(self, format: Format, count: int, rows: int, inputs: int, whole: int) -> Matrices:
        if format.is_float:
            return Matrices(format, inputs, whole, self._new((count, rows, inputs), self.dtype))
        kind, groups = format.kind, (count, -(-inputs // format.group), rows)
        width = -(-inputs // 2) if kind in ("int4", "fp4") else inputs
        return Matrices(
            format,
            inputs,
            whole,
            values=self._new((count, rows, width), torch.uint8),
            scales=self._new(groups, SCALE_TYPES.get(kind, torch.float32)),
            zeros=self._new(groups, torch.uint8) if kind in ("int4", "int8") else None,
            factors=self._new((count, rows), torch.float32) if kind == "fp4" else None,
        )

    def _fill(self, matrices: Matrices, stored: Iterable[Iterable[Slice]]) -> Matrices:
        orders: list[NDArray[Any] | None] = [None] * len(matrices.values)
        for index, slices in enumerate(stored):
            end = 0
            for piece in slices:
                own = slice(end, end := end + len(piece))
                matrices.values[index, own] = _to_tensor(_stored_values(piece, matrices))
                for tensor, part in (matrices.scales, piece.scales), (matrices.zeros, piece.zeros):
                    if tensor is not None:
                        tensor[index, :, own] = _to_tensor(part.T)
                if matrices.factors is not None and piece.factors is not None:
                    matrices.factors[index, own] = _to_tensor(piece.factors)
                if piece.order is not None and not matrices.format.is_float:
                    orders[index] = piece.order.astype(np.int64)
                self._on_progress()
        return replace(matrices, orders=self._stack(orders, np.arange(matrices.inputs)))

    def _stack(self, rows: Sequence[NDArray[Any] | None], absent: NDArray[Any]) -> Tensor | None:
        if all(row is None for row in rows):
            return None
        return self._keep(np.stack([absent if row is None else row for row in rows]))

    def _keep(self, values: NDArray[Any]) -> Tensor:
        tensor = _to_tensor(values)
        return self._new(values.shape, tensor.dtype).copy_(tensor)

    def _new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self.bytes += tensor.nbytes
        return tensor


def _stored_values(rows: Slice, matrices: Matrices) -> NDArray[Any]:
    if matrices.format.is_float and not rows.format.is_float:
        return rows.to_float32()
    if not matrices.is_packed:
        return rows.values
    levels = np.pad(rows.values, ((0, 0), (0, rows.values.shape[1] % 2)))
    packed: NDArray[np.uint8] = levels[:, ::2] | levels[:, 1::2] << 4
    return packed


def _to_tensor(values: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    return tensor.view(torch.bfloat16) if values.dtype == BFLOAT16 else tensor
