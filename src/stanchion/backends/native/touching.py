"""Touches the cache's next pages while the worker is idle, so that steps do not wait for them."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from stanchion.backends.native.pages import Pages
from stanchion.types.cache import CacheShape
from stanchion.types.step import Span

AHEAD_TOKENS, AHEAD_BYTES = 8192, 256 << 20
PIECE_BYTES = 2 << 20
IDLE_SECONDS = 0.05


class Toucher:
    """A system zeroes memory at its first touch, and unused pages are handed out in order."""

    def __init__(self, pages: Pages, shape: CacheShape) -> None:
        self._pages, self._shape = pages, shape
        self._ahead = [
            min(group.pages_for(AHEAD_TOKENS), AHEAD_BYTES // max(1, group.page_bytes))
            for group in shape.groups
        ]
        self._used, self._touched = [0] * len(shape.groups), [0] * len(shape.groups)
        self._thread: threading.Thread | None = None
        self._idle_from = math.inf

    @contextmanager
    def paused_for(self, spans: list[Span]) -> Iterator[None]:
        """Around each pass. Recurrent groups are left alone: their spare pages lie at the end."""
        self._idle_from = math.inf
        try:
            yield
        finally:
            self._idle_from = time.monotonic()
        for index, group in enumerate(self._shape.groups):
            if group.page_bytes and not group.is_recurrent:
                self._used[index] = max(
                    [self._used[index], *(s.tables[index][-1] + 1 for s in spans)]
                )
        if not (self._thread and self._thread.is_alive()) and self._next_piece():
            self._thread = threading.Thread(target=self._touch, daemon=True)
            self._thread.start()

    def _next_piece(self) -> tuple[int, range] | None:
        for index, used in enumerate(self._used):
            start = max(used, self._touched[index])
            stop = min(used + self._ahead[index], self._shape.pages[index])
            if used and start < stop:
                most = 1 + PIECE_BYTES // self._shape.groups[index].page_bytes
                return index, range(start, stop)[:most]
        return None

    def _touch(self) -> None:
        while piece := self._next_piece():
            if time.monotonic() < self._idle_from + IDLE_SECONDS:
                time.sleep(IDLE_SECONDS)
                continue
            self._pages.touch(*piece)
            self._touched[piece[0]] = piece[1].stop
            time.sleep(0)  # touching holds the GIL, which a step may be waiting for
