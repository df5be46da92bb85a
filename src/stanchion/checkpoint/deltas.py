"""Turns an adapter into deltas for one rank's matrices."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion.checkpoint.matrices import to_float32
from stanchion.checkpoint.source import Delta
from stanchion.checkpoint.tensors import DTYPES
from stanchion.ops import Call, Linear, costs
from stanchion.types.adapters import Adapter, Factor


class AdapterDeltas(Mapping[Linear, list[Delta]]):
    """Each is made when it is read, since those of all a model's experts take gigabytes.

    A narrowed Linear takes all of A and its own rows of B, so no floats cross ranks.
    """

    def __init__(
        self, adapter: Adapter, calls: Iterable[Call], on_progress: Callable[[], None]
    ) -> None:
        self._weights, self._on_progress = adapter.weights, on_progress
        self._modules = {each.name: each for each in adapter.modules}
        linears = itertools.chain(*costs.stacks(calls))
        self._linears = dict.fromkeys(
            linear for linear in linears if any(part.name in self._modules for part in linear.parts)
        )

    def __iter__(self) -> Iterator[Linear]:
        return iter(self._linears)

    def __len__(self) -> int:
        return len(self._linears)

    def __getitem__(self, linear: Linear) -> list[Delta]:
        if linear not in self._linears:
            raise KeyError(linear)
        self._on_progress()
        if linear.transpose_of:
            return [Delta(range(a.shape[1]), b.T, a.T) for _, a, b in self._of(linear.transpose_of)]
        return list(self._of(linear))

    def _of(self, linear: Linear) -> Iterator[Delta]:
        first = 0
        for name, parts in itertools.groupby(linear.parts, lambda part: part.name):
            rows = np.concatenate(
                [np.arange(p.rows.start, p.rows.stop, p.rows.step) for p in parts]
            )
            if module := self._modules.get(name):
                a = to_float32(self._stored(module.a).copy())
                b = to_float32(self._stored(module.b)[rows]) * np.float32(module.scale)
                yield Delta(range(first, first + len(rows)), a, b)
            first += len(rows)

    def _stored(self, factor: Factor) -> NDArray[Any]:
        count, kind = math.prod(factor.shape), DTYPES[factor.kind]
        return np.frombuffer(self._weights, kind, count, factor.offset).reshape(factor.shape)
