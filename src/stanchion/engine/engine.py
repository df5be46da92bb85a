"""The running engine: takes admitted jobs and hands out their replies."""

import asyncio
import bisect
import itertools
import logging
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from stanchion.cluster.group import WorkerGroup
from stanchion.core.config import SchedulerConfig
from stanchion.engine.adapters import Adapters
from stanchion.engine.admission import Admission, Job
from stanchion.engine.fleet import Fleet
from stanchion.engine.generation import Generation
from stanchion.engine.model import ModelText
from stanchion.engine.replica import Output, Replica, Stream
from stanchion.engine.reply import Reply
from stanchion.engine.status import ReplicaStatus, Served, Status
from stanchion.engine.supervisor import Supervisor, together
from stanchion.types.config import EngineConfig
from stanchion.types.errors import (
    RequestError,
    RequestFaultError,
    StartupError,
    UnavailableError,
    WorkerLostError,
)
from stanchion.types.request import FinishReason, Request
from stanchion.types.worker import Device, WorkerConfig

log = logging.getLogger(__name__)

# Wide requests enter the schedulers a part at a time, so that neither the loop's work nor the
# number of sequences grows with their width. Those of one client and priority divide a window
# between them, and any may go past its part to keep the seats filled.
CHOICES_PER_SEAT = 2
NARROW = 8  # this many choices of a request always enter at once


@dataclass(slots=True)
class Choices:
    """Those of one request that are unfinished."""

    number: int
    client: Hashable
    priority: int
    arrived_at: float
    coming: Iterator[tuple[int, tuple[Job, Request]]]
    held_back: int  # how many are still to come
    is_wide: bool
    scheduled: set[int] = field(default_factory=set)  # their streams


class Observer:
    """Hears of each choice's progress, for metrics."""

    def generated(self, generation: Generation, now: float) -> None:
        """Called before the generation's times take in `now`."""

    def finished(self, generation: Generation, reason: FinishReason, now: float) -> None: ...


class Engine:
    """Every method runs on the event loop that called `start`."""

    def __init__(
        self,
        config: EngineConfig,
        text: ModelText,
        adapters: Adapters,
        workers: Sequence[WorkerGroup],
        worker_config: WorkerConfig,
        device: Device,
        steps: SchedulerConfig,
    ) -> None:
        self.config, self.text, self.adapters, self.device = config, text, adapters, device
        self.worker_config, self.steps = worker_config, steps
        self.admission = Admission(
            text,
            steps.vocab_size,
            steps.cache.max_length,
            config.max_logprobs,
            config.seed,
            steps.cache.stride,
            config.json_style,
        )
        self.observer = Observer()
        self.failure: str | None = None  # why it takes no more work
        self.stopped: asyncio.Future[None] = asyncio.Future()
        self.held_back = 0  # choices that wait to be given to a replica
        self.is_asleep = False
        self.fleet = fleet = Fleet(steps, len(workers))
        self._supervisors = [
            Supervisor(group, worker_config, fleet, replica, self._deliver)
            for group, replica in zip(workers, fleet.replicas, strict=True)
        ]
        self._served = [Served() for _ in workers]
        self._numbers = itertools.count()
        self._live: dict[int, tuple[Generation, Reply]] = {}  # by the stream's number
        self._choices: dict[Reply, Choices] = {}
        self._holding_back: dict[Reply, None] = {}
        self._wide: dict[Hashable, list[int]] = {}  # the sorted priorities of a client's wide ones
        self._wake = asyncio.Event()
        self._running: asyncio.Task[None] | None = None
        self._switching = asyncio.Lock()  # between awake, asleep and stopped

    @property
    def unfinished(self) -> int:
        return len(self._live) + self.held_back

    @property
    def tokens_generated(self) -> int:
        return sum(served.generated_tokens for served in self._served)

    @property
    def worker_is_up(self) -> bool:
        return self.fleet.is_up

    def status(self) -> Status:
        replicas = map(ReplicaStatus.of, self.fleet.replicas, self._served)
        return Status(self.held_back, list(replicas))

    async def start(self) -> None:
        await together(supervisor.bring_up() for supervisor in self._supervisors)
        self._running = asyncio.create_task(self._run())

    async def stop(self, reason: str = "the engine is shutting down") -> None:
        """End every request with an error, and the workers."""
        self._close(reason)
        async with self._switching:
            await self._end_workers()

    async def sleep(self) -> None:
        """End the workers, which frees all their memory. Unfinished requests wait for `wake_up`."""
        async with self._switching:
            self.is_asleep = True
            await self._end_workers()

    async def wake_up(self) -> None:
        """Raises StartupError if the workers do not start, and then stays asleep."""
        async with self._switching:
            if not self.is_asleep or self.failure is not None:
                return
            try:
                await together(supervisor.start_again() for supervisor in self._supervisors)
            except BaseException as error:
                await self._end_workers()
                if isinstance(error, WorkerLostError):
                    raise StartupError(f"the model did not wake up: {error}") from None
                raise
            self.is_asleep = False
            self._running = asyncio.create_task(self._run())

    async def reset_prefix_cache(self) -> None:
        """Running requests go on. This model's copies in host memory and on disk go too."""
        self.fleet.reset_prefix_cache()
        self._wake.set()

    async def _end_workers(self) -> None:
        if self._running is not None:
            self._running.cancel()
            await asyncio.wait([self._running])
        await together(supervisor.stop() for supervisor in self._supervisors)

    def submit(self, jobs: list[Job], hold: Callable[[int], None], client: Hashable) -> Reply:
        """`hold` hears how many bytes are unread, and may end the request by raising."""
        if self.failure is not None:
            raise UnavailableError(self.failure)
        if self.is_asleep:
            raise UnavailableError("the engine is asleep; call wake_up first")
        reply = Reply(jobs, self._abort, hold, self.config.stream_interval)
        pairs = ((job, job.choice(index)) for job in jobs for index in range(job.params.n))
        count = sum(job.params.n for job in jobs)
        priority = jobs[0].request.priority if jobs else 0
        number, now = next(self._numbers), time.monotonic()
        choices = Choices(number, client, priority, now, enumerate(pairs), count, count > NARROW)
        self._choices[reply] = choices
        self.held_back += count
        self._holding_back[reply] = None
        if choices.is_wide:
            bisect.insort(self._wide.setdefault(client, []), priority)
        self._schedule_more(reply)
        return reply

    def _schedule_more(self, reply: Reply) -> None:
        choices, window = self._choices[reply], CHOICES_PER_SEAT * self.config.seats
        rivals = bisect.bisect(self._wide.get(choices.client, ()), choices.priority)
        share = max(window // (rivals or 1), NARROW)
        while choices.held_back and (len(choices.scheduled) < share or len(self._live) < window):
            index, (job, request) = next(choices.coming)
            choices.held_back -= 1
            self.held_back -= 1
            generation = Generation(index, job, self.text.tokenizer, choices.arrived_at)
            stream = Stream(next(self._numbers), request, choices.number, choices.client)
            generation.replica = self.fleet.add(stream)
            self._live[stream.number] = generation, reply
            choices.scheduled.add(stream.number)
            self._wake.set()
        if not choices.held_back:
            self._holding_back.pop(reply, None)
        if not choices.scheduled:
            self._forget(reply)

    def _forget(self, reply: Reply) -> None:
        choices = self._choices.pop(reply)
        self.held_back -= choices.held_back
        self._holding_back.pop(reply, None)
        if choices.is_wide:
            self._wide[choices.client].remove(choices.priority)
            if not self._wide[choices.client]:
                del self._wide[choices.client]

    async def _run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for supervisor in self._supervisors:
                    tasks.create_task(supervisor.run())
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
            for reply in list(self._holding_back):  # another may have left them a larger part
                self._schedule_more(reply)
            stirred, self.fleet.stirred = self.fleet.stirred, set()
            for index in stirred:
                self._supervisors[index].dispatch()

    def _deliver(self, replica: Replica) -> None:
        now = time.monotonic()
        for output in self.fleet.take_outputs(replica):
            if output.number in self._live:
                generation, reply = self._live[output.number]
                try:
                    self._advance(generation, reply, output, now)
                except RequestError as error:
                    self._fail(reply, error)
                except Exception as error:  # whatever one request's text does, the others go on
                    log.exception("A reply could not be turned into text")
                    replica.scheduler.stats.contained_faults += 1
                    self._fail(reply, RequestFaultError(f"the reply's text failed: {error}"))
        if self.fleet.stirred:
            self._wake.set()

    def _advance(self, generation: Generation, reply: Reply, output: Output, now: float) -> None:
        generation.replica, served = output.replica, self._served[output.replica]
        reply.scheduled_at = reply.scheduled_at or now
        generation.scheduled_at = generation.scheduled_at or now
        if delta := generation.advance(output):
            self.observer.generated(generation, now)
            served.generated_tokens += len(delta.tokens)
            if generation.first_token_at is None:
                served.prompt_tokens += len(generation.job.prompt) - delta.cached_tokens
            generation.first_token_at = generation.first_token_at or now
            generation.last_token_at = now
            reply.put(delta, now)
            # A stop string among accepted drafts comes before any error further on.
            if delta.finish_reason:
                self._finish(output.number, delta.finish_reason)
                return self._schedule_more(reply)
        if output.error:
            if isinstance(output.error, RequestFaultError):
                log.warning("A request failed: %s", output.error)
            elif (grammar := generation.job.grammar) and grammar.dead_end:
                output.error = grammar.dead_end
            self._fail(reply, output.error)
        return None

    def _finish(self, number: int, reason: FinishReason) -> None:
        generation, reply = self._live.pop(number)
        generation.close()
        self._choices[reply].scheduled.remove(number)
        self.observer.finished(generation, reason, time.monotonic())
        if self.failure is None:
            self.fleet.abort(number)
        if self.fleet.stirred or self._holding_back:
            self._wake.set()

    def _abort(self, reply: Reply, reason: FinishReason = "abort") -> None:
        if choices := self._choices.get(reply):
            for number in list(choices.scheduled):
                self._finish(number, reason)
            self._forget(reply)

    def _fail(self, reply: Reply, error: RequestError) -> None:
        reply.fail(error)
        self._abort(reply, "error")

    def _close(self, reason: str) -> None:
        self.failure = self.failure or reason
        for reply in list(self._choices):
            self._fail(reply, UnavailableError(self.failure))
        if not self.stopped.done():
            self.stopped.set_result(None)
