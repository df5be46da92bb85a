"""The one way into the engine, for the server, `run-batch` and `LLM`: memory first, then work."""

from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

from stanchion.api.budget import Reservation, request_budget
from stanchion.api.config import ServerConfig
from stanchion.api.lanes import Lanes
from stanchion.api.served import ServedModel
from stanchion.engine.admission import Job
from stanchion.engine.engine import CHOICES_PER_SEAT, Engine
from stanchion.engine.reply import Reply, job_bytes, token_bytes

# A reply's tokens are reserved up to here. Few choices run longer, and those that do grow into
# what the budget keeps free.
RESERVED_TOKENS = 8192
GRAMMAR_BYTES = 300  # once compiled, for each character of a schema with many properties
# For a choice that follows a JSON grammar. llguidance does not tell what a matcher really holds.
MATCHER_BYTES = 100 << 10


class Service:
    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self.engine, self.model, self.lanes = engine, ServedModel(engine, config), Lanes()
        self.budget = request_budget(engine.config.request_memory_bytes)

    def bytes_for(self, jobs: list[Job], body_bytes: int = 0, is_stream: bool = False) -> int:
        """Raises InvalidRequestError only if the request is certain not to fit."""
        least = likely = body_bytes + sum(map(job_bytes, jobs))
        for job in jobs:
            most, each = job.request.max_tokens, job.params.n * token_bytes(job)
            fewest = min(most, job.params.min_tokens) if job.request.stop_tokens else most
            least += 0 if is_stream else each * fewest
            likely += each * max(min(most, RESERVED_TOKENS), 0 if is_stream else fewest)
        self.budget.check(least)
        if jobs and (grammar := jobs[0].grammar):
            at_once = CHOICES_PER_SEAT * self.engine.config.seats
            likely += MATCHER_BYTES * min(sum(job.params.n for job in jobs), at_once)
            likely += GRAMMAR_BYTES * (len(grammar.rules.lark) + len(grammar.rules.answer))
        return min(likely, self.budget.largest)

    def reserve(self, jobs: list[Job], size: int, client: Hashable = None) -> Reservation:
        """Also for decoding its largest image. They are decoded one at a time."""
        scratch = max((each.scratch_bytes for job in jobs for each in job.pixel_sources), default=0)
        return self.budget.reserve(size, jobs[0].request.priority if jobs else 0, client, scratch)

    async def submit(self, jobs: list[Job], memory: Reservation, body_bytes: int = 0) -> Reply:
        client = memory.client
        if jobs and (grammar := jobs[0].grammar):
            await self.lanes.for_grammar(grammar.compile_seconds).run(grammar.compile, client)
        jobs = [await self._decoded(job, client) if job.pixel_sources else job for job in jobs]
        memory.free_scratch()
        fixed = body_bytes + sum(map(job_bytes, jobs))
        return self.engine.submit(jobs, lambda unread: memory.cover(fixed + unread), client)

    async def _decoded(self, job: Job, client: Hashable) -> Job:
        """Each image takes a turn of its own, so a request with many holds up no other."""
        pixels: dict[bytes, bytes] = {}
        for source in job.pixel_sources:
            pixels |= await self.lanes.for_image(source.scratch_bytes).run(source.pixels, client)
        return job.with_pixels(pixels)

    @asynccontextmanager
    async def generate(self, jobs: list[Job]) -> AsyncIterator[Reply]:
        """For a caller that has admitted the jobs itself."""
        with self.reserve(jobs, self.bytes_for(jobs)) as memory:
            await memory.granted.wait()
            with await self.submit(jobs, memory) as reply:
                yield reply
