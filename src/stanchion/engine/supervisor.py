"""Keeps a worker running, and feeds it the scheduler's steps."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable
from typing import NoReturn, TypeVar

from stanchion.cluster.group import WorkerGroup
from stanchion.core.recovery import CANARY_PAGES, RESTARTS_TO_GIVE_UP, Recovery
from stanchion.core.scheduler import Scheduler
from stanchion.types.config import CacheShape, Device, WorkerConfig
from stanchion.types.errors import StartupError, WorkerLostError
from stanchion.worker import wire

log = logging.getLogger(__name__)

A = TypeVar("A", bound=wire.Message)

RETRY_SECONDS = 0.5  # between failed restarts; doubles each time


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
    """Calls `deliver` whenever the scheduler may have updates."""

    def __init__(
        self,
        workers: WorkerGroup,
        config: WorkerConfig,
        scheduler: Scheduler,
        deliver: Callable[[], None],
    ) -> None:
        self._workers, self._config, self._deliver = workers, config, deliver
        self._recovery = Recovery(scheduler)
        pool = scheduler.config.cache
        self._cache: CacheShape = dataclasses.replace(pool, pages=pool.pages + CANARY_PAGES)
        self.worker_is_up = False

    async def bring_up(self) -> None:
        """Give a loaded worker its cache, and see it pass the canary."""
        await _ask(self._workers, wire.Allocate(self._cache), wire.Allocated)
        canary = self._recovery.next_step()
        assert canary is not None
        self._workers.send(wire.Execute(canary))
        await self._take_answer()
        self.worker_is_up = True

    def dispatch(self) -> None:
        """Send the steps that can go now. Text comes after, so that it overlaps them."""
        while self.worker_is_up and (step := self._recovery.next_step()):
            self._workers.send(wire.Execute(step))
        self._deliver()

    async def run(self) -> NoReturn:
        """Raises WorkerLostError once restarts keep failing."""
        while True:
            self.dispatch()
            try:
                await self._take_answer()
            except WorkerLostError as error:
                await self._replace_worker(str(error))

    async def _take_answer(self) -> None:
        answer = await self._workers.receive()
        if isinstance(answer, wire.Failed):
            log.warning("A step failed (%s); looking for the request at fault", answer.reason)
            self._recovery.step_failed(answer.reason)
        else:
            assert isinstance(answer, wire.Executed)
            self._recovery.step_done(answer.results)

    async def _replace_worker(self, reason: str) -> None:
        self.worker_is_up = False
        delay = 0.0
        while True:
            await self._workers.stop()
            self._recovery.worker_lost(reason)
            if self._recovery.has_given_up:
                raise WorkerLostError(f"{RESTARTS_TO_GIVE_UP} restarts failed in a row: {reason}")
            log.warning("Restarting the worker: %s", reason)
            await asyncio.sleep(delay)
            try:
                await load(self._workers, self._config)
                await self.bring_up()
            except (StartupError, WorkerLostError) as error:
                reason, delay = str(error), 2 * delay or RETRY_SECONDS
            else:
                log.info("The worker is back")
                return
