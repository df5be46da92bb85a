"""The workers as the engine sees them: one thing that answers commands in order."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from typing import Protocol, Self

from stanchion.types.errors import WorkerLostError
from stanchion.types.worker import UNSPLIT, Grid
from stanchion.worker import wire

STALL_SECONDS = 30.0
WATCH_TICKS = 30
# Starting a driver or a collective library takes up to minutes, in calls that show no progress.
ACCELERATOR_START_PATIENCE = 10

Send = Callable[[wire.Command], None]
Deliver = Callable[[wire.Report], None]
# Starts workers that report to a callback. Leaving the context ends them.
Start = Callable[[Deliver], AbstractAsyncContextManager[Send]]


@dataclass(frozen=True, slots=True)
class Place:
    """Which replica a group of workers is. The defaults describe a lone worker."""

    grid: Grid = UNSPLIT
    replica: int = 0
    replicas: int = 1

    @classmethod
    def every(cls, grid: Grid, replicas: int) -> list[Self]:
        return [cls(grid, replica, replicas) for replica in range(replicas)]

    @property
    def host_indices(self) -> range:
        """Of its ranks, if all replicas are on one host."""
        return range(self.replica * self.grid.ranks, (self.replica + 1) * self.grid.ranks)


ALONE = Place()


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
        self._patience = 1  # times the stall limit
        self._reports: asyncio.Queue[wire.Answer | wire.Lost] = asyncio.Queue()
        self._send = await self._cleanup.enter_async_context(self._start(self._deliver))
        self._cleanup.callback(asyncio.create_task(self._watch()).cancel)

    def send(self, command: wire.Command) -> None:
        if isinstance(command, wire.Load):
            is_cpu = command.config.device == "cpu" or command.config.backend == "native"
            self._patience = 1 if is_cpu else ACCELERATOR_START_PATIENCE
        self._unanswered += not isinstance(command, wire.Mask)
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
        is_on_cpu = isinstance(report, wire.Loaded) and report.device.kind == "cpu"
        if is_on_cpu or isinstance(report, wire.Executed):
            self._patience = 1
        if not isinstance(report, wire.Working):
            self._unanswered -= 1
            self._reports.put_nowait(report)

    async def _watch(self) -> None:
        # Ticks, not the clock, so that a pause of the whole machine is not held against it.
        while self._silent_ticks < WATCH_TICKS * self._patience:
            await asyncio.sleep(self._stall_seconds / WATCH_TICKS)
            self._silent_ticks = self._silent_ticks + 1 if self._unanswered else 0
        seconds = self._stall_seconds * self._patience
        self._deliver(wire.Lost(f"the worker made no progress for {seconds:g} s"))
