"""One sequence's pages in one cache group."""

import bisect
from array import array
from collections.abc import Callable, Iterable

from stanchion.core.pages import PagePool, Prefix
from stanchion.types.cache import NO_PAGE, CacheGroup
from stanchion.types.transfer import PageName


class PageTable:
    """Has NO_PAGE where a page was freed or never kept.

    There is no such hole among the pages that the sequence's next span starts from, or after them.
    """

    def __init__(
        self,
        number: int,
        group: CacheGroup,
        pool: PagePool,
        stride: int,
        block_key: Callable[[int], bytes],
    ) -> None:
        self._number, self.group, self.pool = number, group, pool
        self.pages = array("i")
        self.prefix: Prefix | None = None  # its leading pages, if it will never free them
        self._first_own = 0  # before this there are only holes, or the prefix
        self.reserved = 0  # its part of the pool's
        self._stride, self._block_key = stride, block_key
        self._pages_in_block = stride // group.page_size

    def key(self, index: int) -> bytes:
        block, place = divmod(index, self._pages_in_block)
        return self._block_key(block) + place.to_bytes(2) if place else self._block_key(block)

    def name(self, index: int) -> PageName:
        return PageName(self._number, self.key(index))

    def within(self, start: int, end: int) -> range:
        """The pages between two block boundaries."""
        return range(start // self.group.page_size, end // self.group.page_size)

    def behind(self, length: int) -> range:
        """The pages that a span starts from."""
        return range(self.group.first_page(length), self.group.pages_for(length))

    def of_span(self, start: int, end: int) -> "array[int]":
        """One that keeps every position only ever grows, so it is not copied."""
        if self.group.reach is None:
            return self.pages
        return self.pages[self.group.first_page(start) : self.group.pages_for(end)]

    def find(self, length: int) -> tuple["array[int]", int]:
        """The leading cached pages of those behind `length`, and how many of them nobody holds."""
        wanted = self.behind(length)
        if wanted and (prefix := self.pool.held_prefix(self.key(wanted[-1]))):
            return prefix.pages, 0
        pages = self.pool.match(map(self.key, wanted))
        return pages, self.pool.count_free(pages)

    def resume(self, length: int, cached: "array[int]", reserved: int) -> None:
        self._first_own = self.group.first_page(length)
        self.pages = _holes(self._first_own) + cached
        if cached and self.group.reach is None:
            self.prefix = self.pool.hold_prefix(self.key(len(cached) - 1), cached)
            self._first_own = len(cached)
        else:
            self.pool.hold(cached)
        self._reserve(reserved)

    def _reserve(self, count: int) -> None:
        self.pool.reserved += count - self.reserved
        self.reserved = count

    @property
    def room(self) -> int:
        """The length that it could grow to."""
        return (len(self.pages) + self.pool.free) * self.group.page_size

    def grow(self, length: int) -> int:
        """Returns the length that it then reaches."""
        if (count := self.group.pages_for(length) - len(self.pages)) > 0:
            self.pages.extend(self.pool.allocate(count))
            if self.reserved:
                self._reserve(max(0, self.reserved - count))
        return len(self.pages) * self.group.page_size

    def can_leap(self, end: int) -> bool:
        """Whether it has room for a span whose state is kept only at its end."""
        return self.group.is_recurrent and len(self.behind(end)) <= self.pool.free

    def cover(self, end: int) -> None:
        """Take the pages that a span of known tokens must have."""
        if self.group.is_recurrent:
            self.pages += _holes(self.group.first_page(end) - len(self.pages))
        self.grow(end)

    def keep(self, start: int, checkpoint: int) -> None:
        """Have the span from `start` write a checkpoint's pages, if there is room."""
        holes = [index for index in self.behind(checkpoint) if self.pages[index] == NO_PAGE]
        assert all(index * self.group.page_size >= start for index in holes)
        if len(holes) <= self.pool.free:
            for index, page in zip(holes, self.pool.allocate(len(holes)), strict=True):
                self.pages[index] = page

    def publish(self, indices: Iterable[int]) -> None:
        for index in indices:
            if self.pages[index] != NO_PAGE:
                self.pool.publish(self.pages[index], self.key(index))

    def free_behind(self, computed: int, checkpoints: list[int]) -> None:
        """Free what went out of reach as the sequence advanced, but not its last full block's."""
        first_page, last = self.group.first_page, self.behind(computed - computed % self._stride)
        for index in range(self._first_own, first_page(computed)):
            if self.pages[index] != NO_PAGE and index not in last:
                at = bisect.bisect_right(checkpoints, index * self.group.page_size)
                is_wanted = at < len(checkpoints) and first_page(checkpoints[at]) <= index
                self.pool.release([self.pages[index]], evict_first=not is_wanted)
                self.pages[index] = NO_PAGE
        self._first_own = last.start

    def release(self) -> None:
        self.pool.release([page for page in self.pages[self._first_own :] if page != NO_PAGE])
        if self.prefix:
            self.pool.release_prefix(self.prefix)
        self._reserve(0)


def _holes(count: int) -> "array[int]":
    return array("i", [NO_PAGE]) * count
