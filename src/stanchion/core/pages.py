"""The pool of one cache group's pages, and the prefix cache over them."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Prefix:
    """Cached pages that sequences hold together, so that n does not multiply the work."""

    key: bytes  # of the last
    pages: "array[int]"
    holders: int = 0


class PagePool:
    """Counts who holds each page. A cached page that nobody holds counts as free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.reserved = 0  # free pages that running prompts have yet to take
        self._holders: dict[int, int] = {}
        self._untouched = 0  # pages from here on have never been handed out
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and free, oldest first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._prefixes: dict[bytes, Prefix] = {}  # those that are held

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def allocate(self, count: int) -> list[int]:
        assert count <= self.free
        return [self._take() for _ in range(count)]

    def _take(self) -> int:
        # Blank pages first, so that memory is touched only when the cache has to grow.
        if self._blank:
            page = self._blank.pop()
        elif self._untouched < self.size:
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_of

    def page_of(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def match(self, keys: Iterable[bytes]) -> "array[int]":
        """The cached pages for the longest run of leading keys."""
        pages = array("i")
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def count_free(self, pages: Iterable[int]) -> int:
        return sum(page not in self._holders for page in pages)

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, pages: Sequence[int], evict_first: bool = False) -> None:
        # Last first: a prefix is useless without its start, so its end is evicted sooner.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._key_of:
                    self._idle[page] = None
                    self._idle.move_to_end(page, last=not evict_first)
                else:
                    self._blank.append(page)

    def held_prefix(self, key: bytes) -> Prefix | None:
        return self._prefixes.get(key)

    def hold_prefix(self, key: bytes, pages: "array[int]") -> Prefix:
        prefix = self._prefixes.setdefault(key, Prefix(key, pages))
        if not prefix.holders:
            self.hold(pages)
        prefix.holders += 1
        return prefix

    def release_prefix(self, prefix: Prefix) -> None:
        prefix.holders -= 1
        if not prefix.holders:
            self.release(self._prefixes.pop(prefix.key).pages)

    def publish(self, page: int, key: bytes) -> None:
        """Offer a held, full page to later requests. It replaces a copy that nobody holds."""
        if self._page_of.get(key) not in self._holders:
            self.retract(key)
            self._page_of[key] = page
            self._key_of[page] = key

    def retract(self, key: bytes) -> None:
        """Take a page out of the prefix cache, if it is there."""
        if (page := self._page_of.pop(key, None)) is not None:
            del self._key_of[page]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._blank += self._idle
        self._idle.clear()
        self._page_of.clear()
        self._key_of.clear()
