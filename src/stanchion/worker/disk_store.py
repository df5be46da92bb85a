"""Pages on disk. Threads do the I/O, so that a slow, full or hung disk costs only misses."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

from stanchion.worker.page_files import OVERHEAD, PageFiles, space_for

log = logging.getLogger(__name__)

T = TypeVar("T")

READ_SECONDS = 2.0  # that a step may wait for the disk
DRAIN_SECONDS = 10.0
BACKLOG_BYTES = 512 << 20  # waiting to be written; past this, pages are not saved
# Writers share no count. Each measures the folder and clears this share of it, and then together
# they write no more than that.
HEADROOM = 1 / 16


class DiskStore:
    """One thread calls its methods. `writers` is how many of these the server has."""

    def __init__(self, folder: str, limit: int, writers: int) -> None:
        self._files, self._limit, self._writers = PageFiles(folder), limit, writers
        self._reader, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._reading: Future[None] | None = None
        self._removing: Future[None] | None = None  # until it is done, nothing is found
        self._lock = threading.Lock()
        self._unwritten: dict[str, bytes] = {}
        self._backlog = self._failures = 0
        self._allowance = 0  # bytes to write before the folder is measured again
        self._reported: set[str] = set()

    def find(self, names: Sequence[str]) -> list[bool]:
        def is_there(name: str) -> bool:
            return name in self._unwritten or self._files.touch(name)

        return [bool(found) for found in self._read_each(is_there, names)]

    def read(self, names: Sequence[str], size: int) -> list[bytes | None]:
        def content(name: str) -> bytes:
            return self._unwritten.get(name) or self._files.read(name, size)

        return self._read_each(content, names)

    def _read_each(self, read: Callable[[str], T], names: Sequence[str]) -> list[T | None]:
        """None for each that failed, or was not read in time."""
        results: list[T | None] = [None] * len(names)
        is_late = False

        def read_all() -> None:
            for index, name in enumerate(names):
                if not is_late:
                    with self._tolerating():
                        results[index] = read(name)

        # Nobody waits again for a read that hung.
        if names and all(task.done() for task in (self._reading, self._removing) if task):
            self._reading = self._reader.submit(read_all)
            if is_late := bool(wait([self._reading], READ_SECONDS).not_done):
                self._report(f"it did not answer in {READ_SECONDS:g} s")
        return results.copy()

    def accepts(self, size: int) -> bool:
        return self._backlog < BACKLOG_BYTES and space_for(OVERHEAD + size) <= self._limit

    def put(self, name: str, content: bytes) -> None:
        if name not in self._unwritten:
            with self._lock:
                self._backlog += len(content)
            self._unwritten[name] = content
            self._writer.submit(self._write, name, content)

    def _write(self, name: str, content: bytes) -> None:
        with self._tolerating():
            self._make_room(space_for(OVERHEAD + len(content)))
            self._files.write(name, content)
        self._unwritten.pop(name, None)
        with self._lock:
            self._backlog -= len(content)

    def _make_room(self, size: int) -> None:
        if self._allowance < size:
            allowance = max(size, int(self._limit * HEADROOM) // self._writers)
            self._files.prepare()
            self._files.shrink_to(self._limit - allowance * self._writers)
            self._allowance = allowance
        self._allowance -= size

    def drop(self, name: str) -> None:
        self._unwritten.pop(name, None)
        self._remove(self._files.remove, name)

    def clear(self, ending: str) -> None:
        """Drop every page whose name ends so."""
        self._unwritten.clear()
        self._remove(self._files.remove_all, ending)

    def _remove(self, remove: Callable[[str], None], which: str) -> None:
        self._removing = self._writer.submit(self._tolerating()(remove), which)

    def drain(self) -> None:
        wait([self._writer.submit(lambda: None)], DRAIN_SECONDS)

    def take_failures(self) -> int:
        with self._lock:
            failures, self._failures = self._failures, 0
        return failures

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass  # another server, or the user, removed it
        except OSError as error:
            self._report(error.strerror or str(error))

    def _report(self, cause: str) -> None:
        with self._lock:
            self._failures += 1
        if cause not in self._reported:
            self._reported.add(cause)
            log.warning("Some pages in %s will be computed again: %s", self._files.root, cause)
