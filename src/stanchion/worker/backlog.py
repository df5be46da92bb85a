"""Host work that needs a device's results, put off so that the next step can be queued first."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stanchion.types.step import Drawn


@dataclass(slots=True)
class Job:
    work: Callable[[], list[Drawn]] | None  # None once it has an outcome
    outcome: list[Drawn] | Exception


class Backlog:
    """Jobs run in order, on whichever thread first needs one. An error is its own job's alone."""

    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()
        self._last = Job(None, [])
        self._lock = threading.Lock()

    def add(self, work: Callable[[], list[Drawn]]) -> Iterator[Drawn]:
        self._last = Job(work, [])
        self._jobs.append(self._last)
        return self._read(self._last)

    def finish(self) -> None:
        self._run_until(self._last)

    def _read(self, job: Job) -> Iterator[Drawn]:
        self._run_until(job)
        if isinstance(job.outcome, Exception):
            raise job.outcome
        yield from job.outcome

    def _run_until(self, wanted: Job) -> None:
        while wanted.work:
            with self._lock:
                if wanted.work is not None:
                    _run(self._jobs.popleft())


def _run(job: Job) -> None:
    assert job.work is not None
    try:
        job.outcome = job.work()
    except Exception as error:
        job.outcome = error
    job.work = None
