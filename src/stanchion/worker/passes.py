"""Cuts a step into passes that fit a back end's buffers."""

from collections.abc import Iterator
from dataclasses import replace

from stanchion.types.cache import NO_PAGE, CacheShape
from stanchion.types.step import AXES, Span

COORDINATE_BYTES = 4 * AXES


def with_spare_pages(cache: CacheShape) -> CacheShape:
    """Past the scheduler's pages: those that carry a recurrent state from one pass to the next."""
    pages = (n + group.spare_pages for group, n in zip(cache.groups, cache.pages, strict=True))
    return replace(cache, pages=tuple(pages))


def cut_into_passes(spans: list[Span], cache: CacheShape, max_rows: int) -> Iterator[list[Span]]:
    batch: list[Span] = []
    room = max_rows
    for span in spans:
        while len(span.tokens) > room:
            if rows := _rows_before_a_cut(span, room):
                head, span = _cut(span, rows, cache, batch[0] if batch else span)
                batch.append(head)
            if not batch:
                raise ValueError("a joined range is longer than a pass")
            yield batch
            batch, room = [], max_rows
        batch.append(span)
        room -= len(span.tokens)
        if room == 0:
            yield batch
            batch, room = [], max_rows
    if batch:
        yield batch


def _rows_before_a_cut(span: Span, room: int) -> int:
    cut = span.start + room
    return next((start for start, end in span.joined if start < cut < end), cut) - span.start


def _cut(span: Span, rows: int, cache: CacheShape, first_of_pass: Span) -> tuple[Span, Span]:
    """Its first rows, and the rest. Spare pages stand in for any that the rest must start from."""
    cut, heads, tails = span.start + rows, [], []
    for index, group in enumerate(cache.groups):
        table, first = span.tables[index], group.first_page(span.start)
        kept = range(group.first_page(cut) - first, -(-cut // group.page_size) - first)
        if group.is_recurrent:
            spares = range(cache.pages[index], cache.pages[index] + group.spare_pages)
            unused = (page for page in spares if page not in first_of_pass.tables[index])
            table = [next(unused) if p == NO_PAGE and i in kept else p for i, p in enumerate(table)]
        heads.append(table[: kept.stop])
        tails.append(table[kept.start :])
    later = len(span.tokens) - rows
    head = replace(
        span,
        tokens=span.tokens[:rows],
        tables=heads,
        scored=max(0, span.scored - later),
        joined=[each for each in span.joined if each[0] < cut],
        coordinates=span.coordinates[: rows * COORDINATE_BYTES],
        guesses=0,
        next_token=span.tokens[rows],
    )
    tail = replace(
        span,
        start=cut,
        tokens=span.tokens[rows:],
        tables=tails,
        scored=min(later, span.scored),
        joined=[each for each in span.joined if each[0] >= cut],
        coordinates=span.coordinates[rows * COORDINATE_BYTES :],
    )
    return head, tail


def scored_rows(spans: list[Span]) -> list[int]:
    rows: list[int] = []
    end = 0
    for span in spans:
        end += len(span.tokens)
        if span.scored == 1:  # as most are, and a range is slow to make
            rows.append(end - 1)
        else:
            rows += range(end - span.scored, end)
    return rows
