"""The output of one request, as its caller reads it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Self

from stanchion.engine.admission import Job
from stanchion.engine.generation import Delta
from stanchion.types.errors import RequestError


class Reply:
    """Use it in a `with` block: leaving the block stops whatever is still being generated.

    The engine never waits for the reader. What is unread is bounded by the request's max_tokens.
    """

    def __init__(self, jobs: list[Job], abort: Callable[["Reply"], None]) -> None:
        self.jobs = jobs
        self._abort = abort
        self._unfinished = sum(len(job.requests) for job in jobs)
        self._unread: list[Delta] = []
        self._error: RequestError | None = None
        self._changed = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._abort(self)

    def put(self, delta: Delta) -> None:
        self._unread.append(delta)
        self._unfinished -= delta.finish_reason is not None
        self._changed.set()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        """Deltas as they come. If any choice fails, its error is raised after them."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            deltas, self._unread = self._unread, []
            for delta in deltas:
                yield delta
            if self._unread:
                continue
            if self._error is not None:
                raise self._error
            if not self._unfinished:
                return

    def empty_choices(self) -> list[Delta]:
        """A delta for each choice, to extend with those that come."""
        jobs = (job for job in self.jobs for _ in job.requests)
        return [Delta(index, job) for index, job in enumerate(jobs)]

    async def choices(self) -> list[Delta]:
        """Each choice whole, in order."""
        choices = self.empty_choices()
        async for delta in self:
            choices[delta.index].extend(delta)
        return choices
