"""How a kernel finds a position in the paged cache."""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def find_slots(
    block_table: tl.tensor, positions: tl.tensor, low: tl.tensor, high: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In 64 bits, since a cache can hold more values than 32 would count.

    A position outside [low, high), which is never empty, gets a slot that must not be read. A
    mask here would be carried between the stages of the caller's pipeline, in many instructions.
    """
    positions = positions.to(tl.uint32)  # whose division needs no correction for the sign
    first, last = tl.cast(low, tl.uint32) // PAGE_SIZE, tl.cast(high - 1, tl.uint32) // PAGE_SIZE
    places = tl.minimum(tl.maximum(positions // PAGE_SIZE, first), last)
    pages = tl.load(block_table + places).to(tl.uint32)
    return (pages * PAGE_SIZE + positions % PAGE_SIZE).to(tl.int64)
