"""What the worker asks of a back end, and what it gives one to load from."""

from collections.abc import Iterable, Iterator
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
    """Runs a model on one device: number `WorkerConfig.rank.device_index` of its kind.

    The model may be one rank's share of a split one. Its linears then take only some rows of
    their modules, though never none, and it may have no attention at all, and so no cache. The
    ranks of a tensor group meet in `Ops.exchange`: each must run the same passes as the others,
    warm-ups included, and none before `allocate`. Only the last stage is asked to draw.
    """

    device: str  # as PyTorch names it: "cpu", "cuda:1", "npu:0"
    max_rows: int  # in one forward pass, padding included
    max_draws: int  # in one call of `draw`

    @property
    def progress(self) -> int:
        """Changes while work goes on. Another thread may read it."""

    def load(self, source: WeightSource) -> Device:
        """Reports on this device alone, as if no other rank shared its host."""

    def allocate(self, cache: CacheShape) -> None:
        """Also the place for warm-ups and graph capture."""

    def forward(self, spans: list[Span]) -> None:
        """Compute the spans' rows, in order, and write them to the cache.

        This and `draw` may lower the limits above and raise MemoryError, to have the step repeated.
        """

    def draw(self, rows: list[int], draws: list[Draw]) -> Iterable[Drawn]:
        """Sample or score from these rows of the last forward pass.

        If the device `runs_ahead`, only reading the results waits for it. Another thread does that.
        """
