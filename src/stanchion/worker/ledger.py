"""Which tokens each cache page stands for, and which of them a draft model has computed."""

from collections.abc import Iterator, Sequence

import numpy as np


class Ledger:
    """A slot has a stamp, the hash of all tokens up to its own, and the stamp that was drafted.

    So it needs no word of pages that were freed, shared or taken by another sequence.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self._pages = np.zeros((pages, 3, page_size), np.int64)
        self._tokens, self._stamps, self._drafted = (self._pages[:, part].data for part in range(3))

    def write(self, table: Sequence[int], start: int, tokens: Sequence[int]) -> None:
        stamp = self._stamps[next(self._slots(table, start - 1, start))] if start else 0
        for slot, token in zip(self._slots(table, start, start + len(tokens)), tokens, strict=True):
            self._tokens[slot] = token
            self._stamps[slot] = stamp = hash((stamp, token))

    def tokens(self, table: Sequence[int], start: int, end: int) -> list[int]:
        return [self._tokens[slot] for slot in self._slots(table, start, end)]

    def mark_drafted(self, table: Sequence[int], start: int, end: int) -> None:
        for slot in self._slots(table, start, end):
            self._drafted[slot] = self._stamps[slot]

    def first_missing(self, table: Sequence[int], start: int, end: int) -> int:
        """The first position from `start` that the draft has not computed, or `end`."""
        first, skipped = divmod(start, self.page_size)
        pages = np.array(table[first : -(-end // self.page_size)], np.int64)
        differs = self._pages[pages, 1] != self._pages[pages, 2]
        is_missing = differs.ravel()[skipped : skipped + end - start]
        return start + int(is_missing.argmax()) if is_missing.any() else end

    def read_page(self, page: int) -> bytes:
        return bytes(self._pages[page])

    def write_page(self, page: int, content: bytes) -> None:
        self._pages[page] = np.frombuffer(content, np.int64).reshape(3, -1)

    def _slots(self, table: Sequence[int], start: int, end: int) -> Iterator[tuple[int, int]]:
        size = self.page_size
        return ((table[position // size], position % size) for position in range(start, end))
