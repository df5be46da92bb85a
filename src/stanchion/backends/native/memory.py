"""Memory for weights, activations and the cache."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20
CACHE_LINE = 64


class Arena:
    """Hands out zeroed, aligned memory in huge pages. It costs nothing until it is touched."""

    CHUNK = 256 << 20

    def __init__(self) -> None:
        self.allocated = 0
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

    def give_back(self, size: int) -> None:
        """The last `size` bytes of the block that was handed out last."""
        self._used -= size
        self.allocated -= size
        self._chunk[self._used :][:size] = 0
        if (start := self._next_multiple(HUGE_PAGE)) < self._used + size:
            self._region.madvise(mmap.MADV_DONTNEED, start)  # the next block may not fit here

    def _next_multiple(self, alignment: int) -> int:
        """The first free offset whose address is one."""
        return self._used + -(int(self._chunk.ctypes.data) + self._used) % alignment

    def _map(self, size: int) -> None:
        self._region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            self._region.madvise(mmap.MADV_HUGEPAGE)
        self._chunk, self._used = np.frombuffer(self._region, np.uint8), 0
        self._used = self._next_multiple(HUGE_PAGE)
