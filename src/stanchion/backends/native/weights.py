"""Loads weights into the layout that the kernels read."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

from stanchion.ops.backend import Vector, WeightSource
from stanchion.ops.census import Census
from stanchion.ops.formats import Format, Slice
from stanchion.ops.latent import head_matrices
from stanchion.ops.native.memory import Arena
from stanchion.ops.protocol import LatentAttention, Linear, Norm


class Weights:
    """With `round_inputs`, integer weights meet activations that are rounded to 8 bits."""

    def __init__(
        self,
        kernels: ModuleType,
        pool: Any,
        census: Census,
        source: WeightSource,
        round_inputs: bool,
    ) -> None:
        self._kernels, self._pool, self._source = kernels, pool, source
        self._round_inputs = round_inputs
        self._arena = Arena()
        self.linears = {linear: self._linear(linear) for linear in census.linears}
        self.latents = {attention: self._latent(attention) for attention in census.latents}
        self.norms = {norm: self._norm(norm) for norm in census.norms}
        self.vectors = {name: self._keep(source.vector(name)) for name in census.vectors}
        self.bytes = self._arena.allocated

    def _linear(self, linear: Linear) -> Any:
        source, shape = self._source, (linear.outputs, linear.inputs, linear.gated)
        matrix = self._pack(source.format(linear), shape, source.slices(linear))
        if (bias := source.bias(linear)) is not None:
            matrix.set_bias(self._keep(bias))
        return matrix

    def _latent(self, attention: LatentAttention) -> tuple[list[Any], list[Any]]:
        absorb, emit = (
            [self._pack(rows.format, (*rows.values.shape, False), [rows]) for rows in heads]
            for heads in head_matrices(self._source, attention)
        )
        return absorb, emit

    def _pack(self, format: Format, shape: tuple[int, ...], slices: Iterable[Slice]) -> Any:
        kind = self._kernels.Format[format.kind]
        matrix = self._kernels.Matrix(kind, *shape, format.group, self._round_inputs)
        memory = self._arena.take(matrix.bytes)
        matrix.place(memory)
        first = 0
        for rows in slices:
            values, scales, zeros = map(
                np.ascontiguousarray, (rows.values, rows.scales, rows.zeros)
            )
            matrix.write_rows(self._pool, first, values.view(np.uint8), scales, zeros)
            first += len(rows)
        matrix.squeeze()
        self._arena.give_back(len(memory) - matrix.bytes)
        return matrix

    def _norm(self, norm: Norm) -> Any:
        weight, bias = self._source.norm(norm)
        kept_bias = None if bias is None else self._keep(bias)
        return self._kernels.Norm(self._keep(weight), kept_bias, norm.epsilon)

    def _keep(self, values: Vector) -> Vector:
        vector = self._arena.floats(len(values))
        vector[:] = values
        return vector
