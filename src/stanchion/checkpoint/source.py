"""What a back end loads its weights from."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from stanchion.checkpoint.matrices import Format, Slice
from stanchion.ops import Linear, Norm, Vector

Floats = NDArray[np.float32]


class Delta(NamedTuple):
    """LoRA on some of a Linear's stored rows: they gain (x @ a.T) @ b.T, before the activation."""

    rows: range  # consecutive
    a: Floats  # [rank, inputs]
    b: Floats  # [len(rows), rank], with the adapter's scale in it


class WeightSource(Protocol):
    """A checkpoint in the internal formats. It may hold biases that the model does not ask for."""

    def format(self, linear: Linear) -> Format:
        """That of `linear.whole`, so that a split changes no bit."""

    def slices(self, linear: Linear) -> Iterator[Slice]:
        """Its stored rows in order, a few at a time, so that loading never holds them twice."""

    def bias(self, linear: Linear) -> Floats | None:
        """One for each stored row."""

    def norm(self, norm: Norm) -> tuple[Floats, Floats | None]:
        """The weight with its offset added (ones if it has none), and a bias to add after it."""

    def vector(self, vector: Vector) -> Floats:
        """Its rows, flat."""
