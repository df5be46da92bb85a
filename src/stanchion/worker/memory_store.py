"""Pages in host memory. The least recently used go first."""

from collections import OrderedDict

ENTRY_BYTES = 256  # what Python spends on an entry, besides its contents


class MemoryStore:
    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, 0
        self._pages: OrderedDict[str, bytes] = OrderedDict()

    def get(self, name: str) -> bytes | None:
        if name in self._pages:
            self._pages.move_to_end(name)
        return self._pages.get(name)

    def accepts(self, size: int) -> bool:
        return size + ENTRY_BYTES <= self._limit

    def put(self, name: str, content: bytes) -> None:
        if self.accepts(len(content)):
            self.drop(name)
            self._pages[name] = content
            self._used += len(content) + ENTRY_BYTES
            while self._used > self._limit:
                self.drop(next(iter(self._pages)))

    def clear(self) -> None:
        self._pages.clear()
        self._used = 0

    def drop(self, name: str) -> None:
        if (content := self._pages.pop(name, None)) is not None:
            self._used -= len(content) + ENTRY_BYTES
