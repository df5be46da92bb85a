"""What the worker asks of a back end."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

from stanchion.checkpoint.source import Delta, Floats, WeightSource
from stanchion.ops import Linear
from stanchion.types.cache import CacheShape
from stanchion.types.step import Draw, Drawn, Span
from stanchion.types.worker import Device

Rows = Any  # float32, where a back end computes: an array or a tensor, to be sliced and handed back


class Matrix(Protocol):
    """A Linear's weights, as a back end holds them."""

    @property
    def bytes(self) -> int: ...


NONE_LENT: Mapping[Linear, Any] = MappingProxyType({})


class Backend(Protocol):
    """Runs a Program on one device: number `WorkerConfig.rank.device_index` of its kind.

    It may be one rank's share of a split model. Its linears then take only some rows of their
    modules, and it may have no cache in some groups, or none at all. The
    ranks of a tensor group meet in `Exchange`: each must run the same passes as the others,
    warm-ups included, and none before `allocate`. Only the last stage is asked to draw.
    """

    device: str  # as PyTorch names it: "cpu", "cuda:1", "npu:0"
    max_rows: int  # in one forward pass, padding included; at least `Program.longest_joined`
    max_draws: int  # in one call of `draw`
    cache_type: str  # of keys and values

    @property
    def progress(self) -> int:
        """Changes while work goes on. Another thread may read it."""

    def load(self, source: WeightSource, lent: Mapping[Linear, Any] = NONE_LENT) -> Device:
        """Reports on this device alone, as if no other rank shared its host.

        `lent` has matrices of another back end like it, which it neither loads nor counts.
        """

    def matrix(self, linear: Linear) -> Matrix:
        """To lend. It is a table, or the op of a call."""

    def allocate(self, cache: CacheShape) -> None:
        """Also the place for warm-ups and graph capture."""

    def forward(self, spans: list[Span], given: Floats | Rows | None = None) -> None:
        """Compute the spans' rows, in order, and write them to the cache.

        `given` has a row for each of them, for the program's `Given` op.
        This and `draw` may lower the limits above and raise MemoryError, to have the step repeated.
        """

    def draw(self, rows: list[int], draws: list[Draw]) -> Iterable[Drawn]:
        """Sample or score from these rows of the last forward pass.

        If the device `is_asynchronous`, only reading the results waits. Another thread does that.
        """

    def emit(self, rows: list[int]) -> Floats:
        """A copy of the head's output for up to `max_draws` rows of the last forward pass."""

    def streams(self, rows: list[int]) -> Floats:
        """A copy of the body's output for any rows of the last forward pass."""

    def blank_rows(self, count: int, width: int) -> Rows:
        """Zeros, to be given to a pass of this back end or of another like it."""

    def copy_streams(self, rows: list[int], out: Rows) -> None:
        """As many leading columns of `streams` as `out` has. It does not wait for a device."""

    def load_adapter(self, slot: int, deltas: Mapping[Linear, Sequence[Delta]]) -> None:
        """Replaces what the slot held. Rows of other spans keep their bits, in the head too."""

    def read_pages(self, group: int, pages: Sequence[int]) -> list[bytes]:
        """Each page of the group, with every cache's part of it."""

    def write_pages(self, group: int, pages: Sequence[int], contents: Sequence[bytes]) -> None:
        """Takes what `read_pages` gave."""
