"""What the worker asks of a back end, and what it gives one to load from."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stanchion.ops.formats import Format, Slice
from stanchion.ops.protocol import Linear, Norm
from stanchion.types.config import CacheShape, Device
from stanchion.types.step import Draw, Drawn, Span

Vector = NDArray[np.float32]


class WeightSource(Protocol):
    """A checkpoint in the internal formats. It may hold biases that the model does not ask for."""

    def format(self, linear: Linear) -> Format:
        """The same whichever rows of its modules the linear takes."""

    def slices(self, linear: Linear) -> Iterator[Slice]:
        """Its stored rows in order, a few at a time, so that loading never holds them twice."""

    def bias(self, linear: Linear) -> Vector | None:
        """One for each stored row."""

    def norm(self, norm: Norm) -> tuple[Vector, Vector | None]:
        """The weight, and a bias to add after it."""

    def vector(self, name: str) -> Vector: ...


class Backend(Protocol):
    max_rows: int  # in one forward pass
    max_draws: int  # in one call of `draw`

    @property
    def progress(self) -> int:
        """Changes while work goes on. Another thread may read it."""

    def load(self, source: WeightSource) -> Device: ...

    def allocate(self, cache: CacheShape) -> None: ...

    def forward(self, spans: list[Span]) -> None:
        """Compute the spans' rows, in order, and write them to the cache."""

    def draw(self, rows: list[int], draws: list[Draw]) -> list[Drawn]:
        """Sample or score from these rows of the last forward pass."""
