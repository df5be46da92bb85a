"""Selections of rows or columns, as runs."""

import itertools
from collections.abc import Iterator, Sequence

Ranges = tuple[range, ...]


def count(ranges: Sequence[range]) -> int:
    return sum(map(len, ranges))


def consecutive(*widths: int) -> list[range]:
    edges = itertools.accumulate(widths, initial=0)
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def pick(held: Sequence[range], wanted: Sequence[range]) -> Iterator[tuple[int, range]]:
    """Lays `held` end to end and takes the `wanted` places: each run, with its range's index."""
    for places in wanted:
        first = 0
        for index, run in enumerate(held):
            if taken := run[max(0, places.start - first) : max(0, places.stop - first)]:
                yield index, taken
            first += len(run)
