"""A pass's spans as tensors: one array of integers, which reaches the device in one copy."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stanchion.types.config import CacheShape
from stanchion.types.step import LAST_SAMPLED, Span

SEGMENT = 512  # keys that are reduced together, by absolute position
WHOLE = -1  # as a tile's partial: it covers all its rows' keys, and writes their output


@dataclass(frozen=True, slots=True)
class Tiling:
    """How an attention kernel wants its work cut up. Plain attention has one long chunk."""

    height: int  # rows in a tile, at most
    partials: int  # there is room to keep this many results, each of one row and one segment
    window: int
    chunk: int


class Tile(NamedTuple):
    """Consecutive rows of one span and one chunk, and the keys for them to attend to."""

    row: int
    rows: int
    first_key: int
    end_key: int
    partial: int  # where its first row's result goes, or WHOLE


class Tiles(NamedTuple):
    used: Tensor  # [1]: how many entries of the table are
    table: Tensor  # [room, the fields of Tile], tallest first
    merges: Tensor  # [rows, 3]: a row's first partial, the step to its next, and their number


@dataclass(frozen=True, slots=True)
class Batch:
    """Every tensor is int32. Rows past the spans pad the batch: they have no slot and no tile."""

    tokens: Tensor  # -1 - s stands for the token that was sampled from the row in slot s
    positions: Tensor
    slots: Tensor  # in the cache, or -1
    page_lists: Tensor  # where each row's pages start in `pages`
    tiles: dict[Tiling, Tiles]
    pages: Tensor
    page_size: int
    listed: dict[Tiling, list[Tile]]  # the host's copy, which a captured kernel must not read


class Packed(NamedTuple):
    integers: NDArray[np.int32]
    listed: dict[Tiling, list[Tile]]


class Layout:
    """Where each part of a batch of `rows` lies. The pages come last, since their number varies."""

    def __init__(self, rows: int, tilings: Sequence[Tiling], cache: CacheShape) -> None:
        self.rows, self._tilings, self._cache = rows, tilings, cache
        sizes = [rows] * 4
        for tiling in tilings:
            sizes += [1, (rows + tiling.partials) * len(Tile._fields), rows * 3]
        # Triton compiles a kernel again for each new alignment of its arguments.
        *starts, self.pages_start = 0, *itertools.accumulate(-(-size // 4) * 4 for size in sizes)
        self._parts = [slice(at, at + size) for at, size in zip(starts, sizes, strict=True)]

    def view(self, memory: Tensor, listed: dict[Tiling, list[Tile]]) -> Batch:
        tokens, positions, slots, page_lists, *rest = (memory[part] for part in self._parts)
        tiles = {
            tiling: Tiles(used, table.view(-1, len(Tile._fields)), merges.view(-1, 3))
            for tiling, used, table, merges in zip(
                self._tilings, rest[::3], rest[1::3], rest[2::3], strict=True
            )
        }
        pages = memory[self.pages_start :]
        size = self._cache.page_size
        return Batch(tokens, positions, slots, page_lists, tiles, pages, size, listed)

    def pack(self, spans: list[Span], vocab_size: int) -> Packed:
        """Raises ValueError for what would make a kernel reach outside its tensors."""
        size, flatten = self._cache.page_size, itertools.chain.from_iterable
        lengths = np.array([len(span.tokens) for span in spans], np.int64)
        page_counts = np.array([len(span.pages) for span in spans], np.int64)
        starts = np.array([span.start for span in spans], np.int64)
        given = np.fromiter(flatten(span.tokens for span in spans), np.int64)
        pages = np.fromiter(flatten(span.pages for span in spans), np.int64)
        positions = np.arange(len(given)) + (starts + lengths - lengths.cumsum()).repeat(lengths)
        is_awaited = (given == LAST_SAMPLED) & (positions > 0)
        check_range("token", given[~is_awaited], vocab_size)
        check_range("page", pages, self._cache.pages)
        check_range("position", positions, self._cache.max_length)
        page_lists = (page_counts.cumsum() - page_counts).repeat(lengths)

        def slots(at: NDArray[np.int64]) -> NDArray[np.int64]:
            found: NDArray[np.int64] = pages[page_lists + at // size] * size + at % size
            return found

        tokens = np.where(is_awaited, -1 - slots(positions - is_awaited), given)
        parts, listed = [tokens, positions, slots(positions), page_lists], {}
        for tiling in self._tilings:
            listed[tiling], merges = cut_tiles(spans, tiling)
            table = np.fromiter(flatten(listed[tiling]), np.int64)
            parts += [np.array([len(listed[tiling])]), table, merges.ravel()]
        integers = np.zeros(self.pages_start + len(pages), np.int32)
        integers[self._parts[2]] = -1
        for place, part in zip(self._parts, parts, strict=True):
            integers[place][: len(part)] = part
        integers[self.pages_start :] = pages
        return Packed(integers, listed)


def check_range(name: str, values: NDArray[np.integer], end: int) -> None:
    if len(values) and not 0 <= values.min() <= values.max() < end:
        raise ValueError(f"a {name} of the step lies outside 0 to {end - 1}")


def cut_tiles(spans: list[Span], tiling: Tiling) -> tuple[list[Tile], NDArray[np.int64]]:
    """The tiles, and the rows' merges.

    A short span on a long context would keep one processor busy alone. While there is room for
    the partial results, each of its segments becomes a tile.
    """
    tiles: list[Tile] = []
    merges = np.zeros((sum(len(span.tokens) for span in spans), 3), np.int64)
    first_row = partial = 0
    for span in spans:
        for start, end in _stretches(span, tiling):
            row, rows = first_row + start - span.start, end - start
            first_key = max(0, start + 1 - tiling.window)
            edges = range(first_key // SEGMENT * SEGMENT, end, SEGMENT)
            has_room = partial + rows * len(edges) <= tiling.partials
            if len(edges) == 1 or len(span.tokens) > tiling.height or not has_room:
                tiles.append(Tile(row, rows, first_key, end, WHOLE))
                continue
            merges[row : row + rows] = [(partial + i, rows, len(edges)) for i in range(rows)]
            for edge in edges:
                keys = max(edge, first_key), min(edge + SEGMENT, end)
                tiles.append(Tile(row, rows, *keys, partial))
                partial += rows
        first_row += len(span.tokens)
    # The longest work starts first, so that it does not finish last.
    tiles.sort(key=lambda tile: (-tile.rows, tile.first_key - tile.end_key))
    return tiles, merges


def _stretches(span: Span, tiling: Tiling) -> Iterator[tuple[int, int]]:
    start = span.start
    while start < span.end:
        end = min(span.end, start + tiling.height, (start // tiling.chunk + 1) * tiling.chunk)
        yield start, end
        start = end
