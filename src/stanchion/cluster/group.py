"""The workers as the engine sees them: one thing that answers commands in order."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Protocol

from stanchion.types.errors import WorkerLostError
from stanchion.worker import wire

STALL_SECONDS = 30.0
WATCH_TICKS = 30

Send = Callable[[wire.Command], None]
Deliver = Callable[[wire.Report], None]
# Starts workers that report to a callback. Leaving the context ends them.
Start = Callable[[Deliver], AbstractAsyncContextManager[Send]]


class WorkerGroup(Protocol):
    steps_in_flight: int

    async def start(self) -> None: ...

    def send(self, command: wire.Command) -> None:
        """Never blocks or fails: a loss shows in `receive`."""

    async def receive(self) -> wire.Answer:
        """The next answer. Raises WorkerLostError if a worker dies or freezes, even when idle."""

    async def stop(self) -> None:
        """End the workers. The group can then be started again."""


class WatchedGroup:
    """Counts the group as frozen when it owes an answer and no rank of it makes progress."""

    def __init__(self, start: Start, steps_in_flight: int, stall_seconds: float) -> None:
        self.steps_in_flight = steps_in_flight
        self._start, self._stall_seconds = start, stall_seconds
        self._cleanup = AsyncExitStack()

    async def start(self) -> None:
        self._unanswered = self._silent_ticks = 0
        self._reports: asyncio.Queue[wire.Answer | wire.Lost] = asyncio.Queue()
        self._send = await self._cleanup.enter_async_context(self._start(self._deliver))
        self._cleanup.callback(asyncio.create_task(self._watch()).cancel)

    def send(self, command: wire.Command) -> None:
        self._unanswered += 1
        self._send(command)

    async def receive(self) -> wire.Answer:
        report = await self._reports.get()
        if isinstance(report, wire.Lost):
            raise WorkerLostError(report.reason)
        return report

    async def stop(self) -> None:
        await self._cleanup.aclose()

    def _deliver(self, report: wire.Report) -> None:
        self._silent_ticks = 0
        if not isinstance(report, wire.Working):
            self._unanswered -= 1
            self._reports.put_nowait(report)

    async def _watch(self) -> None:
        # Ticks, not the clock, so that a pause of the whole machine is not held against it.
        while self._silent_ticks < WATCH_TICKS:
            await asyncio.sleep(self._stall_seconds / WATCH_TICKS)
            self._silent_ticks = self._silent_ticks + 1 if self._unanswered else 0
        self._deliver(wire.Lost(f"the worker made no progress for {self._stall_seconds:g} s"))
