"""Memory for weights, activations and the cache."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20
CACHE_LINE = 64
MADV_POPULATE_WRITE = 23  # since Linux 5.14; Python does not name it


class Arena:
    """Hands out zeroed, aligned memory in huge pages. It costs nothing until it is touched."""

    CHUNK = 256 << 20

    def __init__(self) -> None:
        self.allocated = 0
        self._regions: dict[range, mmap.mmap] = {}  # by their addresses
        self._map(self.CHUNK)

    def take(self, size: int) -> NDArray[np.uint8]:
        if self._next_multiple(CACHE_LINE) + size > len(self._chunk):
            self._map(max(size, self.CHUNK))
        start = self._next_multiple(CACHE_LINE)
        self._used = start + size
        self.allocated += size
        return self._chunk[start : self._used]

    def floats(self, *shape: int) -> NDArray[np.float32]:
        return self.take(4 * int(np.prod(shape))).view(np.float32).reshape(shape)

    def touch(self, block: NDArray[np.uint8]) -> None:
        """Has the system provide this memory now. Its contents stay as they are."""
        for addresses, region in self._regions.items():
            if block.ctypes.data in addresses:
                page, offset = divmod(block.ctypes.data - addresses.start, mmap.PAGESIZE)
                with contextlib.suppress(OSError):  # not every system can
                    region.madvise(MADV_POPULATE_WRITE, page * mmap.PAGESIZE, offset + block.size)

    def _next_multiple(self, alignment: int) -> int:
        """The first free offset whose address is one."""
        return self._used + -(int(self._chunk.ctypes.data) + self._used) % alignment

    def _map(self, size: int) -> None:
        region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
        self._chunk, self._used = np.frombuffer(region, np.uint8), 0
        start = self._chunk.ctypes.data
        self._regions[range(start, start + len(self._chunk))] = region
        self._used = self._next_multiple(HUGE_PAGE)
