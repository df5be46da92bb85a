"""Arithmetic within a row: norms, sums, products, and moving columns about."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from stanchion.ops.linear import Activation
from stanchion.ops.ranges import Ranges, count, pick
from stanchion.ops.trace import Op, Weight


@dataclass(frozen=True, slots=True)
class Vector(Weight):
    """A small tensor, loaded as flat float32: these rows of its first axis, in this order."""

    name: str
    shape: tuple[int, ...]  # as stored
    rows: Ranges

    @classmethod
    def of(cls, name: str, *shape: int) -> Self:
        return cls(name, shape, (range(shape[0]),))

    @property
    def size(self) -> int:
        return count(self.rows) * math.prod(self.shape[1:])

    def narrowed(self, *rows: range) -> Self:
        return replace(self, rows=tuple(run for _, run in pick(self.rows, rows)))


@dataclass(frozen=True, slots=True)
class Norm(Op, Weight):
    """RMS normalisation, or LayerNorm if centred, then times `offset` plus a weight: (x).

    An input that is wider than the norm is a row of heads, each normalised with the same weight.
    """

    name: str | None  # None has no weight
    width: int
    epsilon: float
    offset: float = 0.0  # the checkpoint's reader adds it to the weight
    centred: bool = False
    bias: bool = False
    groups: int = 1  # equal parts of the width, each normalised on its own

    def output_width(self, inputs: Sequence[int]) -> int:
        (x,) = inputs
        assert x % self.width == 0 and self.width % self.groups == 0
        return x

    @property
    def weights(self) -> Sequence[Weight]:
        return (self,)


@dataclass(frozen=True, slots=True)
class Combine(Op):
    """Column by column: (x, y). A y of one column meets every column of x."""

    operation: Literal["add", "multiply"]

    def output_width(self, inputs: Sequence[int]) -> int:
        x, y = inputs
        assert y in (x, 1)
        return x


add, multiply = Combine("add"), Combine("multiply")


@dataclass(frozen=True, slots=True)
class Scale(Op):
    """Times a constant and a learned weight (for each column, or for all), then activated: (x)."""

    factor: float = 1.0
    weight: Vector | None = None
    activation: Activation | None = None

    def output_width(self, inputs: Sequence[int]) -> int:
        (x,) = inputs
        assert self.weight is None or self.weight.size in (x, 1)
        return x

    @property
    def weights(self) -> Sequence[Weight | None]:
        return (self.weight,)


@dataclass(frozen=True, slots=True)
class Columns(Op):
    """These columns, side by side: (x)."""

    ranges: Ranges

    def output_width(self, inputs: Sequence[int]) -> int:
        (x,) = inputs
        assert all(run.stop <= x for run in self.ranges)
        return count(self.ranges)


@dataclass(frozen=True, slots=True)
class Join(Op):
    """Its inputs, side by side: (x, y, ...)."""

    def output_width(self, inputs: Sequence[int]) -> int:
        return sum(inputs)


join = Join()
