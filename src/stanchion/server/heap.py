"""Collects garbage without long pauses, and gives freed memory back to the system.

Python starts a full collection whenever its objects have grown by a quarter. That walks every open
request while the loop waits, and finds nothing, since a request that ends is freed by its reference
counts. So here one starts only when there are more objects, or more bytes, than what is open
explains. Bytes count too, since a cycle of a few objects can hold a whole reply.

glibc keeps freed memory, in an arena for each thread, so the process would come to hold the sum of
every thread's peak.
"""

import asyncio
import ctypes
import gc
import mmap
import platform
import sys
from collections.abc import Callable
from pathlib import Path

from stanchion.server.exchange import Exchange

M_MMAP_THRESHOLD = -3
MAPPED_BYTES = 1 << 20  # a block this large is unmapped when it is freed; unset, it rises to 32 MiB
TIDY_SECONDS = 1
NEVER = 2**31 - 1
# In blocks of Python's allocator, of about 100 bytes. A request of one choice holds about 250.
SPARE_BLOCKS, OPEN_BLOCKS = 20_000, 500
SPARE_BYTES, OPEN_BYTES = 64 << 20, 200 << 10


def _resident_bytes() -> int:
    """0 if the system does not tell, or no descriptor is free."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


class Growth:
    """Of one measure of the heap, from its least since the last full collection."""

    def __init__(self, measure: Callable[[], int], spare: int, for_each_open: int) -> None:
        self._measure, self._spare, self._for_each_open = measure, spare, for_each_open
        self.restart()

    def restart(self) -> None:
        self._least = self._measure()

    def is_unexplained(self, open_count: int) -> bool:
        now = self._measure()
        self._least = min(self._least, now)
        return now > self._least + self._spare + self._for_each_open * open_count


class Heap:
    """Tidies it soon after a request ends, so an idle server does nothing."""

    def __init__(self, count_open: Callable[[], int]) -> None:
        """`count_open` gives the connections plus the requests."""
        self._count_open = count_open
        self._is_due = self._was_grown = False
        self._growths = (
            Growth(sys.getallocatedblocks, SPARE_BLOCKS, OPEN_BLOCKS),
            Growth(_resident_bytes, SPARE_BYTES, OPEN_BYTES),
        )
        self._glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        if self._glibc:
            self._glibc.mallopt(M_MMAP_THRESHOLD, MAPPED_BYTES)

    def take_over(self) -> None:
        """Once the model has loaded. Python goes on collecting young objects."""
        gc.freeze()  # or each full collection would walk all that start-up left behind
        gc.set_threshold(*gc.get_threshold()[:2], NEVER)
        self._restart()

    def _restart(self) -> None:
        for growth in self._growths:
            growth.restart()

    def record(self, exchange: Exchange) -> None:
        self._tidy_soon()

    def _tidy_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(TIDY_SECONDS, self._tidy)

    def _tidy(self) -> None:
        self._is_due = False
        self.collect_if_grown()
        if self._was_grown:
            self._tidy_soon()
        if self._glibc:
            asyncio.get_running_loop().run_in_executor(None, self._glibc.malloc_trim, 0)

    def collect_if_grown(self) -> None:
        """Only if it was at the last call too. Garbage stays, and a crowd on its way out goes."""
        open_count = self._count_open()
        is_grown = any(growth.is_unexplained(open_count) for growth in self._growths)
        if is_grown and self._was_grown:
            gc.collect()
            self._restart()
            is_grown = False
        self._was_grown = is_grown
