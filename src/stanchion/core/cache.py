"""The cache's groups together: where a sequence can resume, what it holds, and what it leaves.

A window or a state is worth keeping only where somebody will resume. Those lengths are a
sequence's checkpoints.
"""

import bisect
import itertools
from array import array
from dataclasses import dataclass

from stanchion.core.config import SchedulerConfig
from stanchion.core.pages import PagePool
from stanchion.core.sequence import Sequence
from stanchion.core.tables import PageTable
from stanchion.types.cache import NO_PAGE
from stanchion.types.transfer import PageName


@dataclass(frozen=True, slots=True)
class Hit:
    length: int  # from which every group can resume
    pages: tuple["array[int]", ...]  # that each resumes from
    idle: tuple[int, ...]  # how many of those nobody holds
    shared: int  # the length that another sequence had in common with it


class CacheManager:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config, shape = config, config.cache
        self.stride = shape.stride
        self.pools = [PagePool(size) for size in shape.pages]
        self._keeps_all = all(group.reach is None for group in shape.groups)
        self.seats = config.max_sequences
        for group, size in zip(shape.groups, shape.pages, strict=True):
            held = group.held_pages(shape.max_length, self.stride)
            assert size >= held
            if group.is_recurrent:  # a quarter is left for chunks and checkpoints
                self.seats = min(self.seats, max(1, (size - size // 4) // held))
        self._vacant: list[int] = []  # numbers of seats
        self._new_seats = itertools.count()
        self._promised: dict[bytes, Sequence] = {}  # blocks that a running sequence will compute
        # For the worker's stores: pages that are worth a copy, and copies that must be dropped.
        self.unsaved: dict[PageName, int] = {}
        self.spoilt: list[PageName] = []

    @property
    def usage(self) -> float:
        """Of the fullest pool."""
        return max(pool.used / pool.size for pool in self.pools)

    def _tables(self, sequence: Sequence) -> list[PageTable]:
        groups = enumerate(self._config.cache.groups)
        return [
            PageTable(n, group, self.pools[n], self.stride, sequence.key) for n, group in groups
        ]

    def _blocks(self, tokens: int) -> int:
        return tokens // self.stride if self._config.prefix_caching else 0

    def shared_prefix(self, sequence: Sequence) -> tuple[int, Sequence | None]:
        """Its longest prefix that another sequence has too, and who has yet to compute it."""
        length = sequence.next_row + 1
        while length := self.resumable(sequence, length - 1):
            key = sequence.key(length // self.stride - 1)
            if key in self._promised or key in self.pools[0]:
                return length, self._promised.get(key)
        return 0, None

    def resumable(self, sequence: Sequence, length: int) -> int:
        """The last block boundary, up to `length`, that is not inside a joined range."""
        while True:
            boundary = self._blocks(length) * self.stride
            if (length := sequence.cut_before(boundary)) == boundary:
                return boundary

    def look_up(self, sequence: Sequence, shared: int) -> Hit:
        tables, length = self._tables(sequence), shared
        while True:
            found = []
            for table in reversed(tables):  # the shortest reach is the cheapest to rule out
                cached, idle = table.find(length)
                if missing := table.behind(length)[len(cached) :]:
                    length = self.resumable(sequence, missing[0] * table.group.page_size)
                    break
                found.append((cached, idle))
            else:
                pages, idle_counts = zip(*reversed(found), strict=True)
                return Hit(length, pages, idle_counts, shared)

    def _claims(self, sequence: Sequence, hit: Hit) -> list[int]:
        """The pages of its own that its known tokens will need. States come with the seat."""
        gap = len(sequence.tokens) - hit.length
        groups = self._config.cache.groups
        return [0 if group.is_recurrent else group.held_pages(gap, self.stride) for group in groups]

    def fits(self, sequence: Sequence, hit: Hit, beside: int | None) -> bool:
        """Whether it leaves room for `beside` running sequences to go on. None leaves no room."""
        groups, claims = self._config.cache.groups, self._claims(sequence, hit)
        for group, pool, claim, idle in zip(groups, self.pools, claims, hit.idle, strict=True):
            needed = claim + idle
            if beside is not None:
                # A spare page for each, or the newcomer would be preempted at once.
                needed += pool.reserved + beside
                if group.reach is not None:
                    needed += min(group.pages_for(self._config.step_tokens), pool.size // 8)
            if needed > pool.free and not group.is_recurrent:
                return False
        return True

    def start(self, sequence: Sequence, hit: Hit) -> None:
        config, known = self._config, len(sequence.tokens)
        sequence.tables = self._tables(sequence)
        sequence.seat = self._vacant.pop() if self._vacant else next(self._new_seats)
        sequence.covered = 0
        claims = self._claims(sequence, hit)
        for table, cached, idle, claim in zip(
            sequence.tables, hit.pages, hit.idle, claims, strict=True
        ):
            table.resume(hit.length, cached, claim)
            if idle:  # or the stores would take the most used prefixes for the least
                self._save(table, table.behind(hit.length))
        sequence.whole_tables = [table.pages for table in sequence.tables if self._keeps_all]
        sequence.computed = sequence.scheduled = hit.length
        prompt, interval = len(sequence.request.prompt), config.checkpoint_interval
        periodic = range(interval, prompt + sequence.request.max_tokens, interval)
        lengths = hit.length, hit.shared, max(0, prompt - config.checkpoint_margin), *periodic
        sequence.checkpoints = sorted({self.resumable(sequence, length) for length in lengths})
        for block in range(self._blocks(hit.length), self._blocks(known)):
            self._promised[sequence.key(block)] = sequence

    def take_reserved(self, sequence: Sequence) -> None:
        for table in sequence.tables:
            table.grow((len(table.pages) + table.reserved) * table.group.page_size)

    def room(self, sequence: Sequence) -> int:
        return min([table.room for table in sequence.tables])

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Take every page up to `length`, or none if a pool lacks them."""
        if length > sequence.covered:
            if self.room(sequence) < length:
                return False
            sequence.covered = min([table.grow(length) for table in sequence.tables])
        return True

    def cover(self, sequence: Sequence, count: int) -> int:
        """Take pages for a chunk of up to `count` known tokens, and return how many it has."""
        start, tables = sequence.scheduled, sequence.tables
        end = start + count
        while short := [t.room for t in tables if t.room < end and not t.can_leap(end)]:
            end = sequence.cut_before(min(short))
        for table in tables:
            table.cover(end)
        return end - start

    def keep_checkpoints(self, sequence: Sequence, count: int) -> None:
        """Give the states inside a covered chunk such pages as are left."""
        start, end = sequence.scheduled, sequence.scheduled + count
        last = self._blocks(end) * self.stride
        for length in (*_between(sequence.checkpoints, start, end), last):
            for table in sequence.tables:
                if table.group.is_recurrent and length > start:
                    table.keep(start, length)

    def advance(self, sequence: Sequence, computed: int, named: int) -> None:
        """Publish what a step completed, and free what no span that starts at `named` needs."""
        before, sequence.computed = sequence.computed, computed
        if self._keeps_all and before // self.stride == computed // self.stride:
            return
        blocks = range(self._blocks(before), self._blocks(computed))
        if self._promised:
            self._withdraw(sequence, blocks)
        for table in sequence.tables:
            if blocks and not table.group.is_recurrent:
                table.publish(self._pages_of(table, blocks))
            if table.group.reach is not None:
                for length in _between(sequence.checkpoints, before, computed):
                    self._leave_checkpoint(table, length)
                table.free_behind(named, sequence.checkpoints)
            elif self._config.offloads:
                self._save(table, self._pages_of(table, blocks))

    def _leave_checkpoint(self, table: PageTable, length: int) -> None:
        if table.group.is_recurrent:
            table.publish(table.behind(length))
        self._save(table, table.behind(length))

    def _save(self, table: PageTable, indices: range) -> None:
        if self._config.offloads:
            for index in indices:
                if table.pages[index] != NO_PAGE:
                    self.unsaved[table.name(index)] = table.pages[index]

    def _pages_of(self, table: PageTable, blocks: range) -> range:
        per_block = table.group.pages_for(self.stride)
        return range(blocks.start * per_block, blocks.stop * per_block)

    def _withdraw(self, sequence: Sequence, blocks: range) -> None:
        for key in map(sequence.key, blocks):
            if self._promised.get(key) is sequence:
                del self._promised[key]

    def stop(self, sequence: Sequence) -> None:
        """It leaves a checkpoint, for its conversation's next turn or for its own return."""
        done = self._blocks(sequence.computed)
        self._withdraw(sequence, range(done, self._blocks(len(sequence.tokens))))
        for table in sequence.tables:
            if table.group.reach is not None:
                self._leave_checkpoint(table, done * self.stride)

    def retract(self, sequence: Sequence) -> None:
        """Withdraw what it published. What it took from the cache is not its own."""
        own = range(self._blocks(sequence.cached_tokens or 0), self._blocks(sequence.computed))
        for table in self._tables(sequence):
            for index in self._pages_of(table, own):
                table.pool.retract(table.key(index))
                if self._config.offloads:
                    self.unsaved.pop(table.name(index), None)
                    self.spoilt.append(table.name(index))

    def release(self, sequence: Sequence) -> None:
        if sequence.tables:
            self._vacant.append(sequence.seat)
        for table in sequence.tables:
            table.release()
        sequence.tables, sequence.whole_tables, sequence.context = [], [], None

    def forget(self) -> None:
        for pool in self.pools:
            pool.forget()


def _between(lengths: list[int], start: int, end: int) -> list[int]:
    return lengths[bisect.bisect_right(lengths, start) : bisect.bisect_right(lengths, end)]
