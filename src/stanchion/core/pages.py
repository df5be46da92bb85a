"""The pool of cache pages, and the prefix cache over them."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """Counts who holds each page. A cached page that nobody holds counts as free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._untouched = 0  # pages from here on have never been handed out
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and free, oldest first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.size - self.used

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

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages for the longest run of leading keys."""
        pages = []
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

    def release(self, pages: list[int]) -> None:
        # Last first: a prefix is useless without its start, so its end is evicted sooner.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Offer a held, full page to later requests."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def retract(self, pages: Iterable[int]) -> None:
        """Take held pages out of the prefix cache."""
        for page in pages:
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._blank += self._idle
        self._idle.clear()
        self._page_of.clear()
        self._key_of.clear()
