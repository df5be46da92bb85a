"""Loads checkpoint tensors into the layout that the kernels read."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion.ops.backend import Tensors
from stanchion.ops.census import Census
from stanchion.ops.formats import BFLOAT16, to_float32
from stanchion.ops.native.memory import Arena
from stanchion.ops.protocol import Linear


@dataclass(frozen=True, slots=True)
class PackedLinear:
    matrix: Any
    bias: NDArray[np.float32] | None


class Weights:
    def __init__(self, kernels: ModuleType, pool: Any, census: Census, tensors: Tensors) -> None:
        self._kernels, self._pool, self._tensors = kernels, pool, tensors
        self._arena = Arena()
        self.linears = {linear: self._pack(linear) for linear in census.linears}
        self.norms = {norm: self._vector([f"{norm.name}.weight"]) for norm in census.norms}
        self.bytes = self._arena.allocated

    def _pack(self, linear: Linear) -> PackedLinear:
        names = [f"{name}.weight" for name, _ in linear.parts]
        stored = {self._tensors.dtype(name) for name in names}
        dtype = stored.pop() if len(stored) == 1 else np.dtype(np.float32)
        kind = self._kernels.FloatType["bfloat16" if dtype == BFLOAT16 else dtype.name]
        matrix = self._kernels.Matrix(kind, linear.outputs, linear.inputs, linear.gated)
        matrix.place(self._arena.take(matrix.bytes))
        first = 0
        for name in names:
            for rows in self._tensors.read_slices(name):
                rows = rows if rows.dtype == dtype else to_float32(rows)
                matrix.write_rows(self._pool, first, rows.view(np.uint8))
                first += len(rows)
        biases = [f"{name}.bias" for name, _ in linear.parts]
        return PackedLinear(matrix, self._vector(biases) if linear.bias else None)

    def _vector(self, names: list[str]) -> NDArray[np.float32]:
        values = np.concatenate([to_float32(self._tensors.read(name)) for name in names])
        vector = self._arena.floats(len(values))
        vector[:] = values
        return vector
