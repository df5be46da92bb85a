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
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        padded = -(-size // CACHE_LINE) * CACHE_LINE
        if padded > len(self._rest):
            self._rest = _map(max(padded, self.CHUNK))
        block, self._rest = self._rest[:size], self._rest[padded:]
        self.allocated += size
        return block

    def floats(self, *shape: int) -> NDArray[np.float32]:
        return self.take(4 * int(np.prod(shape))).view(np.float32).reshape(shape)


def _map(size: int) -> NDArray[np.uint8]:
    region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(region, np.uint8)
    return memory[-memory.ctypes.data % HUGE_PAGE :][:size]
