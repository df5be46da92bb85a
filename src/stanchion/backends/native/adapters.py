"""Lays out LoRA weights as the kernels read them."""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion.backends.native.memory import Arena
from stanchion.checkpoint.source import Delta, Floats
from stanchion.ops import Linear
from stanchion.types.cache import VALUE_BYTES


def _padded(delta: Delta, ranks: int, inputs: int) -> Delta:
    """With zeros, to multiples of these."""
    more_ranks, more_inputs = (0, -len(delta.a) % ranks), (0, -delta.a.shape[1] % inputs)
    a, b = np.pad(delta.a, (more_ranks, more_inputs)), np.pad(delta.b, ((0, 0), more_ranks))
    return Delta(delta.rows, a, b)


class Adapters:
    """A step reads every adapter that its rows use, so they are held in the type of --dtype."""

    def __init__(self, kernels: ModuleType, matrices: Mapping[Linear, Any], dtype: str) -> None:
        self._kernels, self._matrices, self._dtype = kernels, matrices, dtype
        self._arenas: dict[int, Arena] = {}

    def load(self, slot: int, deltas: Mapping[Linear, Sequence[Delta]]) -> None:
        for linear in deltas.keys() - self._matrices.keys():
            raise ValueError(f"an adapter cannot change {linear.parts[0].name}")
        arena = Arena()
        laid_out = {
            linear: self._lay_out(arena, linear, own) for linear, own in deltas.items() if own
        }
        for linear, matrix in self._matrices.items():
            matrix.set_adapter(slot, laid_out.get(linear))
        self._arenas[slot] = arena

    def _lay_out(self, arena: Arena, linear: Linear, deltas: Sequence[Delta]) -> Any:
        lanes, pieces, first_rank = self._kernels.LANES, [], 0
        abreast, block = self._kernels.RANKS_ABREAST, self._kernels.LOGICAL_LANES
        deltas = [_padded(delta, abreast, block) for delta in deltas]
        a = np.vstack([delta.a for delta in deltas])
        held_a = self._keep(arena, a.reshape(len(a) // abreast, abreast, -1, block).swapaxes(1, 2))
        for delta in deltas:
            rank = len(delta.a)
            for half in range(1 + linear.gated):
                offset = delta.rows.start - half * linear.outputs
                start, stop = max(0, offset), min(linear.outputs, offset + len(delta.rows))
                if start >= stop:
                    continue
                b = np.pad(
                    delta.b[start - offset : stop - offset],
                    ((start % lanes, -stop % lanes), (0, 0)),
                )
                vectors = b.reshape(-1, lanes, rank).transpose(0, 2, 1)
                held_b = self._keep(arena, vectors)
                pieces.append((half, start // lanes, len(vectors), first_rank, rank, held_b))
            first_rank += rank
        kind = self._kernels.CacheType[self._dtype]
        return self._kernels.Adapter(kind, linear.inputs, len(a), held_a, pieces)

    def _keep(self, arena: Arena, values: Floats) -> NDArray[np.uint8]:
        held = arena.take(values.size * VALUE_BYTES[self._dtype])
        kind = self._kernels.CacheType[self._dtype]
        self._kernels.convert(np.ascontiguousarray(values, np.float32), kind, held)
        return held
