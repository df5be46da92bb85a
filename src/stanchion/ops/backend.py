"""What the worker asks of a back end, and what it gives one to load from."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stanchion.types.config import CacheShape, Device
from stanchion.types.step import Draw, Drawn, Span


class Tensors(Protocol):
    def dtype(self, name: str) -> np.dtype[Any]: ...

    def read(self, name: str) -> NDArray[Any]: ...

    def read_slices(self, name: str) -> Iterator[NDArray[Any]]:
        """A matrix as consecutive blocks of rows, so that loading never holds it twice."""


class Backend(Protocol):
    max_rows: int  # in one forward pass
    max_draws: int  # in one call of `draw`

    @property
    def progress(self) -> int:
        """Changes while work goes on. Another thread may read it."""

    def load(self, tensors: Tensors) -> Device: ...

    def allocate(self, cache: CacheShape) -> None: ...

    def forward(self, spans: list[Span]) -> None:
        """Compute the spans' rows, in order, and write them to the cache."""

    def draw(self, rows: list[int], draws: list[Draw]) -> list[Drawn]:
        """Sample or score from these rows of the last forward pass."""
