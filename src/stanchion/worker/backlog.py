"""Host work that needs a device's results, put off so that the next step can be queued first."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from stanchion.types.step import Drawn

Job = Callable[[], list[Drawn]]


class Backlog:
    """Jobs run in order, on whichever thread first needs one. An error is its own job's alone."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Job, Future[list[Drawn]]]] = deque()
        self._last: Future[list[Drawn]] | None = None
        self._lock = threading.Lock()

    def add(self, job: Job) -> Iterator[Drawn]:
        self._last = Future()
        self._jobs.append((job, self._last))
        return self._read(self._last)

    def finish(self) -> None:
        if self._last:
            self._run_until(self._last)

    def _read(self, outcome: Future[list[Drawn]]) -> Iterator[Drawn]:
        self._run_until(outcome)
        yield from outcome.result()

    def _run_until(self, wanted: Future[list[Drawn]]) -> None:
        while not wanted.done():
            with self._lock:
                if not wanted.done():
                    job, outcome = self._jobs.popleft()
                    try:
                        outcome.set_result(job())
                    except Exception as error:
                        outcome.set_exception(error)
