"""Loads weights onto a device. Quantised ones stay as small as they came."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stanchion.ops.backend import WeightSource
from stanchion.ops.formats import BFLOAT16, FLOAT32, Format, Slice
from stanchion.ops.latent import head_matrices
from stanchion.ops.protocol import LatentAttention, Linear, Norm


@dataclass(frozen=True, slots=True)
class Matrices:
    """A stack of matrices of one shape: a single one, a layer's experts, or one for each head.

    Floats have the activations' type. A quantised weight is (value - zero) * scale, and int4
    values lie two to a byte, the earlier input in the low half.
    """

    format: Format
    inputs: int
    gated: bool
    whole_outputs: int  # before any split over ranks
    values: Tensor  # [matrices, stored rows, inputs]
    scales: Tensor | None  # [matrices, groups, stored rows]
    zeros: Tensor | None  # like the scales; only integers have them
    bias: Tensor | None  # [matrices, stored rows]

    @property
    def outputs(self) -> int:
        return self.values.shape[1] // (1 + self.gated)


@dataclass(frozen=True, slots=True)
class NormWeights:
    weight: Tensor
    bias: Tensor | None
    epsilon: float


class Weights:
    """Loads each weight when it is first asked for. `on_progress` is called for every slice."""

    def __init__(
        self,
        source: WeightSource,
        device: torch.device,
        dtype: torch.dtype,
        on_progress: Callable[[], None],
    ) -> None:
        self._source, self.device, self.dtype = source, device, dtype
        self._on_progress = on_progress
        self._loaded: dict[object, Any] = {}
        self.bytes = 0

    def linear(self, linear: Linear) -> Matrices:
        if linear not in self._loaded:
            self._loaded[linear] = self._linears((linear,))
        matrices: Matrices = self._loaded[linear]
        return matrices

    def experts(self, experts: tuple[Linear, ...]) -> Matrices:
        key = experts[0], len(experts)  # hashing hundreds of experts would outlast their kernel
        if key not in self._loaded:
            self._loaded[key] = self._linears(experts)
        matrices: Matrices = self._loaded[key]
        return matrices

    def latent(self, attention: LatentAttention) -> tuple[Matrices, Matrices]:
        """From each head's query to the latent, and from the latent to its value."""
        if attention not in self._loaded:
            absorb, emit = head_matrices(self._source, attention)
            self._loaded[attention] = (
                self._heads(absorb, attention.latent_size, attention.plain_size),
                self._heads(emit, attention.value_size, attention.latent_size),
            )
        pair: tuple[Matrices, Matrices] = self._loaded[attention]
        return pair

    def norm(self, norm: Norm) -> NormWeights:
        if norm not in self._loaded:
            weight, bias = self._source.norm(norm)
            kept_bias = None if bias is None else self._keep(bias)
            self._loaded[norm] = NormWeights(self._keep(weight), kept_bias, norm.epsilon)
        weights: NormWeights = self._loaded[norm]
        return weights

    def vector(self, name: str) -> Tensor:
        if name not in self._loaded:
            self._loaded[name] = self._keep(self._source.vector(name))
        vector: Tensor = self._loaded[name]
        return vector

    def _linears(self, linears: Sequence[Linear]) -> Matrices:
        first, formats = linears[0], {self._source.format(linear) for linear in linears}
        format = formats.pop() if len(formats) == 1 else FLOAT32
        shape = len(linears), first.stored_rows, first.inputs
        tensors = self._stack(format, shape, map(self._source.slices, linears))
        biases, bias = [self._source.bias(linear) for linear in linears], None
        if any(own is not None for own in biases):
            none = np.zeros(first.stored_rows, np.float32)
            bias = self._keep(np.stack([none if own is None else own for own in biases]))
        whole = sum(part.outputs for part in first.parts) // (1 + first.gated)
        return Matrices(format, first.inputs, first.gated, whole, *tensors, bias)

    def _heads(self, heads: list[Slice], outputs: int, inputs: int) -> Matrices:
        tensors = self._stack(FLOAT32, (len(heads), outputs, inputs), ([rows] for rows in heads))
        return Matrices(FLOAT32, inputs, False, outputs, *tensors, None)

    def _stack(
        self, format: Format, shape: tuple[int, int, int], matrices: Iterable[Iterable[Slice]]
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        count, rows, inputs = shape
        is_packed, scales, zeros = format.kind == "int4", None, None
        width = -(-inputs // 2) if is_packed else inputs
        values = self._new((count, rows, width), self.dtype if format.is_float else torch.uint8)
        if not format.is_float:
            groups = count, -(-inputs // format.group), rows
            scales = self._new(groups, torch.float16 if is_packed else torch.float32)
            zeros = None if format.kind == "fp8" else self._new(groups, torch.uint8)
        for index, slices in enumerate(matrices):
            end = 0
            for piece in slices:
                own = slice(end, end := end + len(piece))
                values[index, own] = _to_tensor(_stored_values(piece, format))
                for tensor, part in ((scales, piece.scales), (zeros, piece.zeros)):
                    if tensor is not None:
                        tensor[index, :, own] = _to_tensor(part.T)
                self._on_progress()
        return values, scales, zeros

    def _keep(self, values: NDArray[np.float32]) -> Tensor:
        return self._new(values.shape, torch.float32).copy_(_to_tensor(values))

    def _new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self.bytes += tensor.nbytes
        return tensor


def _stored_values(rows: Slice, format: Format) -> NDArray[Any]:
    if format.is_float and not rows.format.is_float:
        return rows.to_float32()
    if format.kind != "int4":
        return rows.values
    levels = np.pad(rows.values, ((0, 0), (0, rows.values.shape[1] % 2)))
    packed: NDArray[np.uint8] = levels[:, ::2] | levels[:, 1::2] << 4
    return packed


def _to_tensor(values: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    return tensor.view(torch.bfloat16) if values.dtype == BFLOAT16 else tensor
