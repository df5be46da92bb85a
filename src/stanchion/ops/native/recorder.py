"""Records a forward pass once, as a list of kernel calls over fixed buffers."""

import functools
import weakref
from collections import defaultdict
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion.ops.native.memory import Arena
from stanchion.ops.native.weights import Weights
from stanchion.ops.protocol import Attention, Linear, Norm
from stanchion.ops.rotations import rotation_table
from stanchion.types.config import CacheShape, FloatType


@dataclass(eq=False)
class Buffer:
    """Activations. Once the model drops its last reference, later ops reuse the memory."""

    array: NDArray[np.float32]


class Recorder:
    def __init__(
        self,
        kernels: ModuleType,
        pool: Any,
        weights: Weights,
        cache: CacheShape,
        cache_type: FloatType,
        max_rows: int,
    ) -> None:
        self.program = kernels.Program(pool, max_rows)
        self._kernels, self._weights, self._max_rows = kernels, weights, max_rows
        self._cache, self._cache_type = cache, kernels.FloatType[cache_type]
        self.cache_memory: list[NDArray[np.uint8]] = []
        self._activations, self._pages = Arena(), Arena()
        self._spare: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)
        self._rotations = functools.cache(lambda rope: rotation_table(rope, cache.max_length))

    def buffer(self, width: int) -> Buffer:
        spare = self._spare[width]
        buffer = Buffer(spare.pop() if spare else self._activations.floats(self._max_rows, width))
        weakref.finalize(buffer, spare.append, buffer.array)
        return buffer

    def embed(self, table: Linear) -> Buffer:
        out = self.buffer(table.inputs)
        self.program.embed(self._weights.linears[table].matrix, out.array)
        return out

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        out = self.buffer(norm.width)
        self.program.norm(x.array, self._weights.norms[norm], norm.epsilon, out.array)
        return out

    def linear(self, x: Buffer, linear: Linear, residual: Buffer | None = None) -> Buffer:
        out, packed = self.buffer(linear.outputs), self._weights.linears[linear]
        added = None if residual is None else residual.array
        self.program.linear(x.array, packed.matrix, packed.bias, added, out.array)
        return out

    def attend(self, qkv: Buffer, attention: Attention) -> Buffer:
        shape, size = self._cache, attention.head_size
        cache = self._kernels.Cache(
            self._cache_type, shape.pages, shape.page_size, attention.kv_heads, size
        )
        self.cache_memory.append(self._pages.take(cache.bytes))
        cache.place(self.cache_memory[-1])
        out, rotations = self.buffer(attention.heads * size), self._rotations(attention.rope)
        self.program.attend(
            qkv.array, cache, attention.heads, attention.scale, rotations, out.array
        )
        return out
