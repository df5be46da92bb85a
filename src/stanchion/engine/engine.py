"""The running engine: takes admitted jobs and hands out their replies."""

import asyncio
import logging
import time
from collections import defaultdict

from stanchion.cluster.group import WorkerGroup
from stanchion.core.scheduler import Scheduler
from stanchion.core.sequence import Sequence, Update
from stanchion.engine.admission import Admission, Job
from stanchion.engine.generation import Generation
from stanchion.engine.model import ModelText
from stanchion.engine.reply import Reply
from stanchion.engine.supervisor import Supervisor
from stanchion.types.config import Device, EngineConfig, SchedulerConfig, WorkerConfig
from stanchion.types.errors import (
    RequestError,
    RequestFaultError,
    UnavailableError,
    WorkerLostError,
)
from stanchion.types.request import FinishReason

log = logging.getLogger(__name__)


class Observer:
    """Hears of each choice's progress, for metrics."""

    def generated(self, generation: Generation, count: int, now: float) -> None:
        """Called before the generation's times take in `now`."""

    def finished(self, generation: Generation, reason: FinishReason, now: float) -> None: ...


class Engine:
    """Every method runs on the event loop that called `start`."""

    def __init__(
        self,
        config: EngineConfig,
        text: ModelText,
        workers: WorkerGroup,
        worker_config: WorkerConfig,
        device: Device,
        steps: SchedulerConfig,
    ) -> None:
        self.config, self.text, self.device = config, text, device
        self.scheduler = Scheduler(steps)
        self.admission = Admission(
            text, steps.vocab_size, steps.cache.max_length, config.max_logprobs, config.seed
        )
        self.observer = Observer()
        self.failure: str | None = None  # why it takes no more work
        self.held_tokens = 0  # in the prompts of unfinished choices
        self.prompt_tokens_computed = self.tokens_generated = 0
        self._workers = workers
        self._supervisor = Supervisor(workers, worker_config, self.scheduler, self._deliver)
        self._live: dict[Sequence, tuple[Generation, Reply]] = {}
        self._sequences: defaultdict[Reply, set[Sequence]] = defaultdict(set)
        self._wake = asyncio.Event()

    @property
    def unfinished(self) -> int:
        return len(self._live)

    @property
    def worker_is_up(self) -> bool:
        return self._supervisor.worker_is_up

    async def start(self) -> None:
        await self._supervisor.bring_up()
        self.stopped = asyncio.create_task(self._run())

    async def stop(self, reason: str = "the engine is shutting down") -> None:
        """End every request with an error, and the workers."""
        self._close(reason)
        self.stopped.cancel()
        await asyncio.wait([self.stopped])
        await self._workers.stop()

    def submit(self, jobs: list[Job]) -> Reply:
        if self.failure is not None:
            raise UnavailableError(self.failure)
        reply, now = Reply(jobs, self._abort), time.monotonic()
        choices = ((job, request) for job in jobs for request in job.requests)
        for index, (job, request) in enumerate(choices):
            sequence = self.scheduler.add(request)
            self._live[sequence] = Generation(index, job, self.text.tokenizer, now), reply
            self._sequences[reply].add(sequence)
            self.held_tokens += len(job.prompt)
        self._wake.set()
        return reply

    async def _run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._supervisor.run())
                tasks.create_task(self._dispatch_on_wake())
        except ExceptionGroup as group:
            error = group.exceptions[0]
            is_expected = isinstance(error, WorkerLostError)
            log.error("The engine has stopped: %s", error, exc_info=None if is_expected else error)
            self._close(f"the engine has stopped: {error}")

    async def _dispatch_on_wake(self) -> None:
        """A task of its own, so that jobs submitted together go into one step."""
        while True:
            await self._wake.wait()
            self._wake.clear()
            self._supervisor.dispatch()

    def _deliver(self) -> None:
        now = time.monotonic()
        for update in self.scheduler.take_updates():
            if update.sequence in self._live:
                generation, reply = self._live[update.sequence]
                try:
                    self._advance(generation, reply, update, now)
                except Exception as error:  # whatever one request's text does, the others go on
                    log.exception("A reply could not be turned into text")
                    self.scheduler.stats.contained_faults += 1
                    self._fail(reply, RequestFaultError(f"the reply's text failed: {error}"))

    def _advance(self, generation: Generation, reply: Reply, update: Update, now: float) -> None:
        generation.scheduled_at = generation.scheduled_at or now
        if delta := generation.advance(update):
            self.observer.generated(generation, len(delta.tokens), now)
            self.tokens_generated += len(delta.tokens)
            if generation.first_token_at is None:
                self.prompt_tokens_computed += len(generation.job.prompt) - delta.cached_tokens
            generation.first_token_at = generation.first_token_at or now
            generation.last_token_at = now
            reply.put(delta)
            # A stop string among accepted drafts comes before any error further on.
            if delta.finish_reason:
                return self._finish(update.sequence, delta.finish_reason)
        if update.error:
            if isinstance(update.error, RequestFaultError):
                log.warning("A request failed: %s", update.error)
            elif (grammar := generation.job.grammar) and grammar.dead_end:
                update.error = grammar.dead_end
            self._fail(reply, update.error)
        return None

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        generation, reply = self._live.pop(sequence)
        self._sequences[reply].remove(sequence)
        if not self._sequences[reply]:
            del self._sequences[reply]
        self.held_tokens -= len(generation.job.prompt)
        self.observer.finished(generation, reason, time.monotonic())
        if not sequence.ended and self.failure is None:
            self.scheduler.end(sequence)
            self._wake.set()  # its pages may be what another was waiting for

    def _abort(self, reply: Reply, reason: FinishReason = "abort") -> None:
        for sequence in list(self._sequences.get(reply, ())):
            self._finish(sequence, reason)

    def _fail(self, reply: Reply, error: RequestError) -> None:
        reply.fail(error)
        self._abort(reply, "error")

    def _close(self, reason: str) -> None:
        self.failure = self.failure or reason
        for reply in list(self._sequences):
            self._fail(reply, UnavailableError(self.failure))
