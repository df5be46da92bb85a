"""The cache, as the scheduler and the workers both see it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

NO_PAGE = -1  # in a recurrent group's page table: the page is not kept
VALUE_BYTES = {"fp8": 1, "int16": 2, "float16": 2, "bfloat16": 2, "float32": 4}


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """The caches that keep the same positions, and so share page tables."""

    page_size: int  # in tokens
    page_bytes: int
    reach: int | None = None  # to go on at `start`, hold the pages of [start - reach, start)
    # Its ops carry their state through a span themselves. So a span needs only the pages that it
    # starts from, and those that a later span will start from.
    is_recurrent: bool = False

    def first_page(self, start: int) -> int:
        """The page at which a span's table begins."""
        return 0 if self.reach is None else max(0, start - self.reach) // self.page_size

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def held_pages(self, length: int, stride: int) -> int:
        """The most that a sequence of this length holds, if it goes on one row at a time.

        Besides those within its reach, it keeps those to resume at the last multiple of `stride`.
        """
        if self.reach is None:
            return self.pages_for(length)
        behind = self.pages_for(self.reach)
        return min(self.pages_for(length), behind + min(self.pages_for(stride), behind + 1))

    @property
    def spare_pages(self) -> int:
        """A worker's own. A pass goes on from at most one cut, and ends in at most one more."""
        return 2 * (self.pages_for(self.reach or 0) + 1) if self.is_recurrent else 0


def common_stride(groups: Iterable[CacheGroup]) -> int:
    """Every group's pages end at each multiple of this, so a cached prefix may end there."""
    return math.lcm(*(group.page_size for group in groups))


@dataclass(frozen=True, slots=True)
class CacheShape:
    groups: tuple[CacheGroup, ...]
    pages: tuple[int, ...]  # of each group
    max_length: int  # of a sequence, in tokens

    @property
    def stride(self) -> int:
        return common_stride(self.groups)

    def group_index(self, reach: int | None, is_recurrent: bool) -> int:
        kinds = [(group.reach, group.is_recurrent) for group in self.groups]
        return kinds.index((reach, is_recurrent))
