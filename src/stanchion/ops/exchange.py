"""The one op that a split model adds. Models never call it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stanchion.ops.trace import Op

# Reads its first argument, which may be None, and fills its second.
Transfer = Callable[[Any, Any], None]


@dataclass(frozen=True, slots=True, eq=False)
class Exchange(Op):
    """Calls `transfer(x, out)` at this point of every pass, even if `out` goes unused: (x).

    Gathers, and a stage's input and output, are transfers. x is None if it has no columns.

    Both are contiguous numpy arrays or torch tensors on `Backend.device`, with a row for each of
    the pass's. Padding rows may follow, if every rank pads alike. `out` is float32 whatever x is,
    and `width` wide, which may be 0; any op may read it. A transfer only queues work on the
    current stream, so a graph may capture it.
    """

    transfer: Transfer
    width: int
    # On every rank, only matmuls read `out`. So x and `out` may have the type that those round to.
    feeds_matmuls: bool = False

    def output_width(self, inputs: Sequence[int]) -> int:
        return self.width
