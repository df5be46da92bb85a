"""Keeps a replica's workers running, and feeds them its steps."""

import asyncio
import contextlib
import dataclasses
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, NoReturn, TypeVar

from stanchion.cluster.group import WorkerGroup
from stanchion.core.recovery import CANARY_PAGES, RESTARTS_TO_GIVE_UP
from stanchion.engine.fleet import Fleet
from stanchion.engine.replica import Replica
from stanchion.types.cache import CacheShape
from stanchion.types.errors import StartupError, WorkerLostError
from stanchion.types.step import LateMasks, Step
from stanchion.types.transfer import Transfer
from stanchion.types.worker import Device, WorkerConfig
from stanchion.worker import wire
from stanchion.worker.deltas import StepEncoder

log = logging.getLogger(__name__)

A = TypeVar("A", bound=wire.Message)
T = TypeVar("T")

RETRY_SECONDS = 0.5  # between failed restarts; doubles each time
MOST_RETRY_SECONDS = 30.0
SAVING_SECONDS = 10  # that a stop waits for the disk


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first error cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def load(workers: WorkerGroup, config: WorkerConfig) -> Device:
    await workers.start()
    return (await _ask(workers, wire.Load(config), wire.Loaded)).device


async def _ask(workers: WorkerGroup, command: wire.Command, expected: type[A]) -> A:
    workers.send(command)
    answer = await workers.receive()
    if isinstance(answer, wire.Failed):
        raise StartupError(answer.reason)
    assert isinstance(answer, expected)
    return answer


class Supervisor:
    """Calls `deliver` whenever the replica may have outputs, or may have stirred others."""

    def __init__(
        self,
        workers: WorkerGroup,
        config: WorkerConfig,
        fleet: Fleet,
        replica: Replica,
        deliver: Callable[[Replica], None],
    ) -> None:
        self._workers, self._config, self._deliver = workers, config, deliver
        self._fleet, self._replica, self._recovery = fleet, replica, replica.recovery
        self._offload = replica.scheduler.offload
        self._unanswered: deque[Step | Transfer] = deque()
        pool = fleet.config.cache
        self._cache: CacheShape = dataclasses.replace(
            pool, pages=tuple(n + CANARY_PAGES for n in pool.pages)
        )

    async def bring_up(self) -> None:
        """Give a loaded worker its cache, and see it pass the canary."""
        await _ask(self._workers, wire.Allocate(self._cache), wire.Allocated)
        canary = self._recovery.next_step()
        assert canary is not None
        self._unanswered.clear()
        self._steps = StepEncoder()
        self._send(canary)
        await self._take_answer()
        self._fleet.came_up(self._replica)

    async def start_again(self) -> None:
        await load(self._workers, self._config)
        await self.bring_up()

    async def stop(self) -> None:
        """Once `run` is cancelled. Its streams are kept."""
        was_up, self._replica.is_up = self._replica.is_up, False
        try:
            if was_up and self._config.stores and self._config.stores.folder:
                await self._save_last_pages()
        finally:
            await self._workers.stop()
            self._fleet.stopped(self._replica)

    async def _save_last_pages(self) -> None:
        transfer = self._offload.next_transfer(is_last=True)
        assert transfer is not None
        self._send(transfer)
        with contextlib.suppress(WorkerLostError, TimeoutError):
            async with asyncio.timeout(SAVING_SECONDS):
                for _ in self._unanswered:
                    await self._workers.receive()

    def dispatch(self) -> None:
        """Send the steps that can go now. Text comes after, so that it overlaps them."""
        for command in self._replica.next_commands():
            self._send(command)
        self._deliver(self._replica)

    def _send(self, command: Step | LateMasks | Transfer) -> None:
        if isinstance(command, LateMasks):
            self._workers.send(wire.Mask(command))
            return
        self._unanswered.append(command)
        self._workers.send(
            self._steps.encode(command) if isinstance(command, Step) else wire.Copy(command)
        )

    async def run(self) -> NoReturn:
        """Raises WorkerLostError once the restarts of every replica keep failing."""
        while True:
            self.dispatch()
            try:
                await self._take_answer()
            except WorkerLostError as error:
                await self._replace_worker(str(error))

    async def _take_answer(self) -> None:
        answer = await self._workers.receive()
        if isinstance(self._unanswered.popleft(), Transfer):
            if isinstance(answer, wire.Failed):
                raise WorkerLostError(f"copying pages failed: {answer.reason}")
            assert isinstance(answer, wire.Copied)
            self._offload.transferred(answer.receipt)
        elif isinstance(answer, wire.Failed):
            log.warning("A step failed (%s); looking for the request at fault", answer.reason)
            self._recovery.step_failed(answer.reason)
        else:
            assert isinstance(answer, wire.Executed)
            self._recovery.step_done(answer.results)

    async def _replace_worker(self, reason: str) -> None:
        delay = 0.0
        while True:
            # Its streams leave first, since a worker can take seconds to end.
            self._fleet.lost(self._replica, reason)
            self._deliver(self._replica)
            await self._workers.stop()
            if self._fleet.has_given_up:
                raise WorkerLostError(f"{RESTARTS_TO_GIVE_UP} restarts failed in a row: {reason}")
            log.warning("Restarting the worker of replica %d: %s", self._replica.index, reason)
            await asyncio.sleep(delay)
            try:
                await self.start_again()
            except (StartupError, WorkerLostError) as error:
                reason, delay = str(error), min(2 * delay, MOST_RETRY_SECONDS) or RETRY_SECONDS
            else:
                log.info("The worker of replica %d is back", self._replica.index)
                return
