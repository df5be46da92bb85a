"""Loads weights into the layout that the kernels read."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion.backends import host
from stanchion.backends.latent import head_matrices
from stanchion.backends.native.memory import Arena
from stanchion.backends.protocol import NONE_LENT
from stanchion.checkpoint.matrices import MXFP4, NVFP4, Format, Slice
from stanchion.checkpoint.source import WeightSource
from stanchion.ops import Call, LatentAttention, Linear, Norm, Vector, costs

FP4_NAMES = {NVFP4: "nvfp4", MXFP4: "mxfp4"}
CACHED_MULTIPLE = 2  # a cache still keeps a part of weights that are up to this many times its size


class Weights:
    """With `round_inputs`, integer and fp4 weights meet activations that are rounded to 8 bits.

    With `int16`, float weights and their activations are both rounded to 16-bit integers.
    """

    def __init__(
        self,
        kernels: ModuleType,
        pool: Any,
        calls: list[Call],
        source: WeightSource,
        round_inputs: bool,
        int16: bool = False,
        lent: Mapping[Linear, Any] = NONE_LENT,
    ) -> None:
        self._kernels, self._pool, self._source = kernels, pool, source
        self._round_inputs, self._int16 = round_inputs, int16
        self._arena = Arena()
        latents = [call.op for call in calls if isinstance(call.op, LatentAttention)]
        linears = costs.weights(
            (call for call in calls if not isinstance(call.op, LatentAttention)), Linear
        )
        self.linears = {linear: lent.get(linear) or self._linear(linear) for linear in linears}
        for attention in latents:
            self.linears.update(self._heads(attention))
        self.norms = {norm: self._norm(norm) for norm in costs.weights(calls, Norm)}
        self.vectors = {v: self._keep(source.vector(v)) for v in costs.weights(calls, Vector)}
        self.bytes = self._arena.allocated
        if self.bytes > CACHED_MULTIPLE * host.last_level_cache():
            for matrix in self.linears.values():
                matrix.outgrows_cache = True

    def _linear(self, linear: Linear) -> Any:
        source, shape = self._source, (linear.outputs, linear.inputs, linear.gated)
        matrix = self._pack(source.format(linear), shape, source.slices(linear))
        if (bias := source.bias(linear)) is not None:
            matrix.set_bias(self._keep(bias))
        return matrix

    def _heads(self, attention: LatentAttention) -> Iterator[tuple[Linear, Any]]:
        matrices = chain(*head_matrices(self._source, attention))
        for head, rows in zip(chain(*attention.head_linears), matrices, strict=True):
            yield head, self._pack(rows.format, (head.outputs, head.inputs, False), [rows])

    def _pack(self, format: Format, shape: tuple[int, ...], slices: Iterable[Slice]) -> Any:
        kind = self._kernels.Format[FP4_NAMES.get(format, format.kind)]
        rounds = self._int16 if format.is_float else self._round_inputs
        matrix = self._kernels.Matrix(kind, *shape, format.group, rounds)
        matrix.place(self._arena.take(matrix.bytes))
        first, factors, order = 0, [], None
        for rows in slices:
            parts = rows.values, rows.scales, rows.zeros
            matrix.write_rows(
                self._pool, first, *(np.ascontiguousarray(part).view(np.uint8) for part in parts)
            )
            first, order = first + len(rows), rows.order
            factors += [] if rows.factors is None else [rows.factors]
        if any((part != 1).any() for part in factors):
            matrix.set_factors(self._keep(np.concatenate(factors)))
        if order is not None:
            matrix.set_order(self._keep(order))
        return matrix

    def _norm(self, norm: Norm) -> Any:
        weight, bias = self._source.norm(norm)
        kept_bias = None if bias is None else self._keep(bias)
        return self._kernels.Norm(
            self._keep(weight), kept_bias, norm.epsilon, norm.centred, norm.groups
        )

    def _keep(self, values: NDArray[Any]) -> NDArray[Any]:
        vector = self._arena.take(values.nbytes).view(values.dtype)
        vector[:] = values
        return vector
