"""The mean of a joined range. Its rows are summed in order, and its columns side by side."""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from stanchion.backends.device.batch import Batch
from stanchion.backends.triton.chip import UNFUSED, blocks

COLUMNS = 128


def average(x: Tensor, batch: Batch) -> Tensor:
    (rows, width), out = x.shape, x.new_empty(x.shape)
    _average[rows, blocks(width, COLUMNS)](
        x.contiguous(), batch.joined_before, batch.joined_after, out,
        width, COLUMNS, num_warps=1, **UNFUSED,
    )  # fmt: skip
    return out


@triton.jit
def _average(
    x: tl.tensor, joined_before: tl.tensor, joined_after: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of a range's first row do its work."""
    first, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if tl.load(joined_before + first) > 0:
        return
    count, total = 1 + tl.load(joined_after + first), tl.full((BLOCK,), 0, tl.float32)
    for row in tl.range(first, first + count, num_stages=8):
        total += tl.load(x + row * WIDTH + columns, columns < WIDTH, 0)
    mean = total / count
    for row in range(first, first + count):
        tl.store(out + row * WIDTH + columns, mean, columns < WIDTH)
