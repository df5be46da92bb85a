"""Cuts a pass's rows into the tiles that a kernel's programs take, with no loop over the spans."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SEGMENT = 512  # keys that are reduced together, by absolute position
WHOLE = -1  # as a tile's partial: it covers all its rows' keys, and writes their output
UNBOUNDED = 1 << 30

Integers = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Tiling:
    """How a kernel wants its work cut up. By default, each span is one tile."""

    height: int = UNBOUNDED  # rows in a tile, at most
    partials: int = 0  # there is room to keep this many results, each of one row and one segment
    window: int = UNBOUNDED
    chunk: int = UNBOUNDED  # of dual-chunk attention
    selected: int = UNBOUNDED  # with a selection, keys are counted by their place in it
    joins: bool = False  # a row also sees the later rows of its joined range


SPANS = Tiling()


class Tile(NamedTuple):
    """Consecutive rows of one span and one chunk, and the keys for them to attend to."""

    row: int
    rows: int
    first_key: int
    end_key: int
    partial: int  # where its first row's result goes, or WHOLE


def cut_tiles(
    positions: Integers, offsets: Integers, joined_after: Integers, tiling: Tiling
) -> tuple[Integers, Integers]:
    """A table of Tiles, tallest first; and each row's first partial, their step and their number.

    `offsets` has each row's place in its span. A short span on a long context would keep one
    processor busy alone. While there is room for the partial results, each of its segments becomes
    a tile.
    """
    row = np.flatnonzero(np.minimum(offsets, positions % tiling.chunk) % tiling.height == 0)
    rows, start = _run_lengths(row, len(positions)), positions[row]
    first_key = np.maximum(0, start + 1 - tiling.window)
    later = joined_after[row + rows - 1] * tiling.joins
    end_key = np.minimum(start + rows + later, tiling.selected)
    segments = (end_key - 1) // SEGMENT - first_key // SEGMENT + 1
    span_rows = _run_lengths(np.flatnonzero(offsets == 0), len(offsets))
    is_short = span_rows.repeat(span_rows)[row] <= tiling.height
    needed = rows * segments * (is_short & (segments > 1))
    ends = needed.cumsum()
    is_split, first_partial = (needed > 0) & (ends <= tiling.partials), ends - needed

    merges = np.array([first_partial, rows, segments * is_split]).T.repeat(rows, 0)
    merges[:, 0] += places_in_runs(rows)

    counts = np.where(is_split, segments, 1)
    table = np.array([row, rows, first_key, end_key, first_partial]).T.repeat(counts, 0)
    _, rows, first_key, end_key, partial = table.T
    index, is_split = places_in_runs(counts), is_split.repeat(counts)
    edge = (first_key // SEGMENT + index) * SEGMENT
    np.maximum(first_key, edge, out=first_key)
    np.minimum(end_key, edge + SEGMENT, out=end_key, where=is_split)
    partial[:] = np.where(is_split, partial + index * rows, WHOLE)
    # The longest work starts first, so that it does not finish last.
    return table[np.argsort(first_key - end_key - rows * UNBOUNDED, kind="stable")], merges


def _run_lengths(starts: Integers, end: int) -> Integers:
    lengths: Integers = np.concatenate([starts, [end]])[1:] - starts
    return lengths


def places_in_runs(lengths: Integers) -> Integers:
    """0 to n - 1 for each length n, end to end."""
    starts: Integers = (lengths.cumsum() - lengths).repeat(lengths)
    return np.arange(len(starts), dtype=np.int64) - starts
