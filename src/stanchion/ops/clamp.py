"""Learned bounds on activations."""

from collections.abc import Sequence
from dataclasses import dataclass

from stanchion.ops.rows import Vector
from stanchion.ops.trace import Op, Weight


@dataclass(frozen=True, slots=True)
class Clamp(Op):
    """min(max(x, low), high), with one pair of bounds, perhaps infinite, for all columns: (x)."""

    low: Vector
    high: Vector

    def output_width(self, inputs: Sequence[int]) -> int:
        (x,) = inputs
        assert self.low.size == self.high.size == 1
        return x

    @property
    def weights(self) -> Sequence[Weight]:
        return self.low, self.high
