"""How a kernel finds a position in the paged cache."""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def find_slots(
    block_table: tl.tensor, positions: tl.tensor, is_read: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """In 64 bits, since a cache can hold more values than 32 would count."""
    pages = tl.load(block_table + positions // PAGE_SIZE, is_read, 0).to(tl.int64)
    return pages * PAGE_SIZE + positions % PAGE_SIZE
