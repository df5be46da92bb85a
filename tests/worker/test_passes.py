from hypothesis import given
from hypothesis import strategies as st

from stanchion.types.cache import NO_PAGE, CacheGroup, CacheShape
from stanchion.types.step import Span
from stanchion.worker.passes import cut_into_passes, with_spare_pages

GROUPS = CacheGroup(3, 1), CacheGroup(3, 1, reach=5), CacheGroup(4, 1, reach=3, is_recurrent=True)
CACHE = CacheShape(GROUPS, (1000,) * 3, 100)


def make_span(number, start, length):
    """Its recurrent table keeps only the pages at its two ends."""
    end, tables = start + length, []
    for group in GROUPS:
        pages = range(group.first_page(start), -(-end // group.page_size))
        inner = range(-(-start // group.page_size), group.first_page(end))
        is_kept = [not group.is_recurrent or page not in inner for page in pages]
        tables.append(
            [100 * number + p if k else NO_PAGE for p, k in zip(pages, is_kept, strict=True)]
        )
    return Span(start, [number] * length, tables, length // 2)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 40)), max_size=4), st.integers(1, 30))
def test_each_pass_finds_what_its_spans_go_on_from(shapes, max_rows):
    spans = [make_span(number, *shape) for number, shape in enumerate(shapes)]
    slots, rows, scored = {}, [], []

    def places(span, positions_of):
        for index, (group, table) in enumerate(zip(GROUPS, span.tables, strict=True)):
            for position in positions_of(group):
                page = table[position // group.page_size - group.first_page(span.start)]
                assert page < with_spare_pages(CACHE).pages[index]
                yield (index, page, position % group.page_size), (span.tokens[0], position)

    def behind(span):
        return places(span, lambda g: range(max(0, span.start - (g.reach or 100)), span.start))

    for span in spans:
        slots.update(behind(span))
    for batch in cut_into_passes(spans, CACHE, max_rows):
        assert sum(len(span.tokens) for span in batch) <= max_rows
        for span in batch:  # a pass's spans run at once, so no write may spoil what one reads
            written = places(span, lambda _, span=span: range(span.start, span.end))
            slots.update((slot, held) for slot, held in written if slot[1] != NO_PAGE)
        for span in batch:
            assert all(slots.get(slot) == held for slot, held in behind(span))
            rows += [(span.tokens[0], position) for position in range(span.start, span.end)]
            scored += rows[len(rows) - span.scored :]
    assert rows == [(s.tokens[0], position) for s in spans for position in range(s.start, s.end)]
    assert scored == [(s.tokens[0], p) for s in spans for p in range(s.end - s.scored, s.end)]
