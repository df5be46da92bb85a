"""A pass's spans as tensors: one array of integers, which reaches the device in one copy."""

import itertools
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stanchion.backends.device.tiles import (
    UNBOUNDED,
    Integers,
    Tile,
    Tiling,
    cut_tiles,
    places_in_runs,
)
from stanchion.types.cache import NO_PAGE, CacheShape
from stanchion.types.moves import NO_SLOT
from stanchion.types.step import AXES, LAST_SAMPLED, Span

ROW_FIELDS = 6  # the first of a Batch, which have one integer for each row


class PageTables(NamedTuple):
    """Those of one cache group. For a row, position p is in `pages[origins[row] + p // size]`."""

    slots: Tensor  # where each row is stored: its page * size + its place there, or NO_SLOT
    origins: Tensor
    pages: Tensor
    size: int

    def find(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Where these rows' sequences keep these positions. NO_PAGE gives the spare page."""
        pages = self.pages[self.origins[rows] + positions // self.size]
        return pages.long() * self.size + positions % self.size


class Tiles(NamedTuple):
    used: Tensor  # [1]: how many entries of the table are
    table: Tensor  # [room, the fields of Tile], tallest first
    merges: Tensor  # [rows, 3]: a row's first partial, the step to its next, and their number
    on_host: Integers  # the used entries; in a graph, those with which it was captured


@dataclass(frozen=True, slots=True)
class Batch:
    """Rows past the spans pad the batch: they have no slot and no tile. What is packed is int32."""

    tokens: Tensor  # -1 - s stands for the token that was sampled from the row in group 0's slot s
    positions: Tensor
    offsets: Tensor  # of each row in its span
    joined_before: Tensor  # how many rows of its joined range come before each row
    joined_after: Tensor
    adapters: Tensor  # each row's slot, or NO_SLOT
    coordinates: Tensor  # [rows, AXES]
    tables: list[PageTables]  # for each cache group
    tiles: dict[Tiling, Tiles]
    # These are added on the device, if the program reads them.
    given: Tensor | None = None
    adapter_routes: Tensor | None = None  # `adapters`, in the form that a Router gives

    def take(self, rows: Tensor) -> Self:
        """For ops that read no other row."""
        return replace(
            self,
            tokens=self.tokens[rows],
            adapters=self.adapters[rows],
            coordinates=self.coordinates[rows],
            given=None if self.given is None else self.given[rows],
        )


class Bounds(NamedTuple):
    """What the values of a step must stay below."""

    token: int
    adapter: int = 0
    coordinate: int = UNBOUNDED


class Resident(NamedTuple):
    """The first group's tables, if the device has them already."""

    pages: NDArray[np.int32]  # as they are there, and checked
    origins: Integers  # of each span


class HostRows(NamedTuple):
    """Where rows' sequences lie in one cache group, as in PageTables."""

    positions: Integers
    origins: Integers
    pages: NDArray[np.int32]
    size: int

    def slots(self, positions: Integers) -> Integers:
        """Of one position for each row."""
        found = self.pages[self.origins + positions // self.size].astype(np.int64)
        return np.where(found == NO_PAGE, NO_SLOT, found * self.size + positions % self.size)


class PackedBatch(NamedTuple):
    integers: NDArray[np.int32]
    tiles: list[Integers]  # for each tiling


class BatchPacker:
    """Lays out a batch of `rows`. The pages come last, since their number varies."""

    def __init__(self, rows: int, tilings: Sequence[Tiling], cache: CacheShape) -> None:
        self.rows, self._tilings, self._cache = rows, tilings, cache
        sizes = [rows] * ROW_FIELDS + [rows * AXES] + [rows] * 2 * len(cache.groups)
        for tiling in tilings:
            sizes += [1, (rows + tiling.partials) * len(Tile._fields), rows * 3]
        # Triton compiles a kernel again for each new alignment of its arguments.
        *starts, self.pages_start = 0, *itertools.accumulate(-(-size // 4) * 4 for size in sizes)
        self._parts = [slice(at, at + size) for at, size in zip(starts, sizes, strict=True)]

    def view(self, memory: Tensor, packed: PackedBatch, resident: Tensor | None = None) -> Batch:
        parts, pages = (memory[part] for part in self._parts), memory[self.pages_start :]
        tokens, positions, offsets, before, after, adapters = itertools.islice(parts, ROW_FIELDS)
        coordinates = next(parts).view(-1, AXES)
        tables = [
            PageTables(next(parts), next(parts), pages, group.page_size)
            for group in self._cache.groups
        ]
        if resident is not None:
            tables[0] = tables[0]._replace(pages=resident)
        tiles = {}
        for tiling, on_host in zip(self._tilings, packed.tiles, strict=True):
            used, table, merges = itertools.islice(parts, 3)
            table, merges = table.view(-1, len(Tile._fields)), merges.view(-1, 3)
            tiles[tiling] = Tiles(used, table, merges, on_host)
        return Batch(
            tokens, positions, offsets, before, after, adapters, coordinates, tables, tiles
        )

    def pack(
        self, spans: list[Span], bounds: Bounds, resident: Resident | None = None
    ) -> PackedBatch:
        """Raises ValueError for what would make a kernel reach outside its tensors."""
        lengths = np.array([len(span.tokens) for span in spans], np.int64)
        offsets = places_in_runs(lengths)
        positions = offsets + np.array([span.start for span in spans], np.int64).repeat(lengths)
        given = np.array([token for span in spans for token in span.tokens], np.int64)
        is_awaited = (given == LAST_SAMPLED) & (positions > 0)
        check_range("token", given[~is_awaited], bounds.token)
        check_range("position", positions, self._cache.max_length)

        adapters = np.full(self.rows, NO_SLOT)
        adapters[: len(given)] = np.array([span.adapter for span in spans], np.int64).repeat(
            lengths
        )
        check_range("slot", adapters[adapters != NO_SLOT], bounds.adapter)
        before, after, coordinates = _place_rows(spans, lengths.cumsum() - lengths, positions)
        check_range("coordinate", coordinates, bounds.coordinate)

        parts = [given, positions, offsets, before, after, adapters, coordinates.ravel()]
        pages, groups = end_to_end([]), []
        for index, group in enumerate(self._cache.groups):
            if index == 0 and resident:
                listed, origins = resident
            else:
                pages, origins = self._append_tables(pages, spans, index)
                listed = pages
            rows = HostRows(positions, origins.repeat(lengths), listed, group.page_size)
            slots = np.full(self.rows, NO_SLOT)
            slots[: len(given)] = rows.slots(positions)
            parts += [slots, rows.origins]
            groups.append(rows)
        if groups:
            parts[0] = np.where(is_awaited, -1 - groups[0].slots(positions - is_awaited), given)

        tiles = []
        for tiling in self._tilings:
            table, merges = cut_tiles(positions, offsets, after, tiling)
            parts += [np.array([len(table)]), table.ravel(), merges.ravel()]
            tiles.append(table)
        integers = np.zeros(self.pages_start + len(pages), np.int32)
        for place, part in zip(self._parts, parts, strict=True):
            integers[place][: len(part)] = part
        integers[self.pages_start :] = pages
        return PackedBatch(integers, tiles)

    def _append_tables(
        self, pages: NDArray[np.int32], spans: list[Span], index: int
    ) -> tuple[NDArray[np.int32], Integers]:
        """`pages` and then one group's tables, and each span's origin among them."""
        group, own = self._cache.groups[index], end_to_end(span.tables[index] for span in spans)
        kept = own[own != NO_PAGE] if group.is_recurrent else own
        check_range("page", kept, self._cache.pages[index])
        counts = np.array([len(span.tables[index]) for span in spans], np.int64)
        skipped = np.array([group.first_page(span.start) for span in spans], np.int64)
        return np.concatenate([pages, own]), len(pages) + counts.cumsum() - counts - skipped


def check_range(name: str, values: NDArray[np.integer], end: int) -> None:
    # Unsigned, a negative value is too large as well.
    if len(values) and values.astype(np.uint64).max() >= end:
        raise ValueError(f"a {name} of the step lies outside 0 to {end - 1}")


def _place_rows(
    spans: list[Span], first_rows: Integers, positions: Integers
) -> tuple[Integers, Integers, Integers]:
    """A Batch's `joined_before`, `joined_after` and `coordinates`."""
    before, after = np.zeros((2, len(positions)), np.int64)
    coordinates = positions[:, None].repeat(AXES, 1)
    for index in [index for index, span in enumerate(spans) if span.coordinates or span.joined]:
        span, first = spans[index], int(first_rows[index])
        if span.coordinates:
            own = np.frombuffer(span.coordinates, np.int32).reshape(len(span.tokens), AXES)
            coordinates[first : first + len(own)] = own
        for start, end in span.joined:
            if not span.start <= start <= end <= span.end:
                raise ValueError("a joined range of the step lies outside its span")
            rows = slice(first + start - span.start, first + end - span.start)
            before[rows], after[rows] = positions[rows] - start, end - 1 - positions[rows]
    return before, after, coordinates


def end_to_end(tables: Iterable[Sequence[int]]) -> NDArray[np.int32]:
    """The scheduler's tables are arrays, which are copied whole."""
    joined = array("i")
    for table in tables:
        joined.extend(table)
    return np.frombuffer(joined, np.int32)
