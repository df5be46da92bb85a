"""Ops for rows that are not a causal stream of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stanchion.ops.trace import Op


@dataclass(frozen=True, slots=True)
class Given(Op):
    """The rows that the worker hands to the pass, or zeros if it hands none: (tokens).

    They are a tower's patches, a picture's embeddings, or the states that a draft head reads.
    A program has at most one.
    """

    width: int

    def output_width(self, inputs: Sequence[int]) -> int:
        return self.width


@dataclass(frozen=True, slots=True)
class Pool(Op):
    """Each row of a joined range becomes the range's first row, or its mean: (x).

    The mean is the sum in row order, divided by the count. A row in no range stays as it is.
    """

    kind: Literal["first", "mean"]

    def output_width(self, inputs: Sequence[int]) -> int:
        (x,) = inputs
        return x

    @property
    def reads_other_rows(self) -> bool:
        return True
