"""Brings the longest stored prefix of one sequence back into the prefix cache.

Only the worker knows what is stored, since a folder is shared and its files may be damaged. So a
restore is a dialogue: it asks which pages exist, and then for those that it can resume from.
"""

from collections.abc import Generator
from typing import NamedTuple

from stanchion.core.cache import CacheManager
from stanchion.core.sequence import Sequence
from stanchion.core.tables import PageTable
from stanchion.types.transfer import PageCopy, PageName

LOOKUP_BLOCKS = 1024  # in one question


class Question(NamedTuple):
    lookups: list[PageName]
    restores: list[PageCopy]


# Each answer says which of the question's pages were found. Closing it gives back what it holds.
Dialogue = Generator[Question, list[bool], None]


class Restore:
    def __init__(self, cache: CacheManager, sequence: Sequence, batch_bytes: int) -> None:
        self._cache, self._sequence, self._batch_bytes = cache, sequence, batch_bytes
        self._start = sequence.computed
        self._stored: set[PageName] = set()
        self.held: list[list[int]] = [[] for _ in sequence.tables]  # the pages of each group
        self.shared = cache.resumable(sequence, sequence.next_row)  # falls to where it parts

    def run(self) -> Dialogue:
        yield from self._look_up()
        while (length := self._longest()) > self._start:
            if (yield from self._fetch(length)):
                return

    def _has(self, table: PageTable, index: int) -> bool:
        name = table.name(index)
        return name in self._stored or name.key in table.pool

    def _look_up(self) -> Dialogue:
        tables, start = self._sequence.tables, self._start
        while start < self.shared:
            end = min(self.shared, start + LOOKUP_BLOCKS * self._cache.stride)
            pages = [(table, index) for table in tables for index in table.within(start, end)]
            names = [table.name(i) for table, i in pages if not self._has(table, i)]
            found = yield Question(names, [])
            self._stored.update(name for name, has in zip(names, found, strict=True) if has)
            for table, index in pages:
                if table.group.reach is None and not self._has(table, index):
                    self.shared = self._before(table, index)
                    return
            start = end

    def _before(self, table: PageTable, index: int) -> int:
        return self._cache.resumable(self._sequence, index * table.group.page_size)

    def _longest(self) -> int:
        """The length from which every group could resume, with the pages that are stored."""
        length = self.shared
        while length > self._start:
            for table in reversed(self._sequence.tables):  # the shortest reach first
                missing = (i for i in self._wanted(table, length) if not self._has(table, i))
                if (index := next(missing, None)) is not None:
                    length = self._before(table, index)
                    break
            else:
                break
        return length

    def _wanted(self, table: PageTable, length: int) -> range:
        """The pages behind `length`. Those behind the start are cached, if it keeps them all."""
        is_whole = table.group.reach is None
        return table.within(self._start, length) if is_whole else table.behind(length)

    def _fetch(self, length: int) -> Generator[Question, list[bool], bool]:
        """False if a page has gone since the lookup, so that a shorter prefix is worth a try."""
        tables, copies = self._sequence.tables, list[PageCopy]()
        try:
            for table, held in zip(tables, self.held, strict=True):
                pool, names = table.pool, list(map(table.name, self._wanted(table, length)))
                cached = [page for name in names if (page := pool.page_of(name.key)) is not None]
                absent = [name for name in names if name.key not in pool]
                if len(absent) + pool.count_free(cached) > pool.free:
                    return True
                pool.hold(cached)
                blank = pool.allocate(len(absent))
                held += cached + blank
                copies += map(PageCopy, absent, blank)
            for batch in self._batches(copies):
                found = yield Question([], batch)
                for (name, page), is_found in zip(batch, found, strict=True):
                    if is_found:
                        tables[name.group].pool.publish(page, name.key)
                    else:
                        self._stored.remove(name)
                if not all(found):
                    return False
            return True
        finally:
            # A restore still in flight reaches these pages before any later step can.
            for table, held in zip(tables, self.held, strict=True):
                table.pool.release(held)
                held.clear()

    def _batches(self, copies: list[PageCopy]) -> Generator[list[PageCopy], None, None]:
        batch, size = [], 0
        for copy in copies:
            batch.append(copy)
            size += self._sequence.tables[copy.name.group].group.page_bytes
            if size >= self._batch_bytes or copy is copies[-1]:
                yield batch
                batch, size = [], 0
