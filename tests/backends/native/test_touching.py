"""Cache pages are touched ahead of their use."""

from types import SimpleNamespace

import psutil

from stanchion.backends.native.memory import Arena
from stanchion.backends.native.touching import AHEAD_TOKENS, Toucher
from stanchion.types.cache import CacheGroup, CacheShape
from stanchion.types.step import Span


def test_the_pages_past_the_last_in_use_are_touched_once_and_only_between_passes():
    touched, ahead = [], AHEAD_TOKENS // 16
    pages = SimpleNamespace(touch=lambda group, pages: touched.extend(pages))
    toucher = Toucher(pages, CacheShape((CacheGroup(16, 50_000),), (ahead + 20,), 64))
    for last, end in (9, ahead + 10), (30, ahead + 20):
        before = len(touched)
        with toucher.paused_for([Span(16, [0], [[0, last]], 0)]):
            assert len(touched) == before
        toucher._thread.join()
        assert touched == list(range(10, end))


def test_touching_makes_memory_resident_and_keeps_its_contents():
    arena, process = Arena(), psutil.Process()
    arena.take(100)
    block = arena.take(32 << 20)
    block[5], before = 7, process.memory_info().rss
    arena.touch(block)
    assert process.memory_info().rss - before > 24 << 20
    assert block.sum() == block[5] == 7
