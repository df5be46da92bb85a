"""What every route shares: the engine, the model's names, and the bounds on waiting work."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from stanchion.engine.admission import Job
from stanchion.engine.engine import Engine
from stanchion.engine.reply import Reply
from stanchion.server.body import convert
from stanchion.server.config import ServerConfig
from stanchion.server.schemas import Body
from stanchion.types.config import EngineConfig
from stanchion.types.errors import NotFoundError, UnavailableError

T = TypeVar("T")
B = TypeVar("B", bound=Body)

LARGE_BYTES = 64 << 10
MAX_HELD_BYTES = 512 << 20  # of bodies that are being read, prepared or answered
MAX_HELD_TOKENS = 64_000_000  # in the prompts of unfinished choices


class Frontend:
    engine: Engine  # from `attach` on

    def __init__(self, engine_config: EngineConfig, config: ServerConfig) -> None:
        self.model_names = config.served_model_name or (engine_config.model,)
        self.draining = False
        self.loaded = asyncio.Event()
        self.open_requests = 0
        self._capacity = engine_config.max_num_seqs + config.max_num_queued_reqs
        self._held_bytes = 0
        # Large jobs queue among themselves, so that they never hold up small ones.
        self._small, self._large = ThreadPoolExecutor(2), ThreadPoolExecutor(1)

    def attach(self, engine: Engine) -> None:
        self.engine = engine
        self.loaded.set()

    @property
    def is_healthy(self) -> bool:
        return not self.loaded.is_set() or self.engine.failure is None

    @property
    def is_ready(self) -> bool:
        serving = self.loaded.is_set() and self.is_healthy and not self.draining
        return serving and self.engine.worker_is_up

    @contextmanager
    def seat(self, body_bytes: int) -> Iterator[None]:
        """Held for the life of a request. Raises UnavailableError if there is none."""
        if self.draining:
            raise UnavailableError("the server is shutting down")
        bytes_ran_out = body_bytes > LARGE_BYTES and self._held_bytes > MAX_HELD_BYTES
        if self.open_requests >= self._capacity or bytes_ran_out:
            raise _queue_full()
        self.open_requests += 1
        self._held_bytes += body_bytes
        try:
            yield
        finally:
            self.open_requests -= 1
            self._held_bytes -= body_bytes

    def submit(self, jobs: list[Job]) -> Reply:
        if self.engine.unfinished >= self._capacity or self.engine.held_tokens > MAX_HELD_TOKENS:
            raise _queue_full()
        return self.engine.submit(jobs)

    async def offload(self, size: int, work: Callable[[], T]) -> T:
        """Run work on about `size` bytes off the event loop, which also drives the engine."""
        lane = self._large if size > LARGE_BYTES else self._small
        return await asyncio.get_running_loop().run_in_executor(lane, work)

    def parse(self, fields: dict[str, Any], schema: type[B]) -> B:
        body = convert(fields, schema)
        self.model_name(body.model)
        return body

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self.model_names:
            problem = f"the model {asked[:200]!a} does not exist; use {self.model_names[0]}"
            raise NotFoundError(problem, "model")
        return asked or self.model_names[0]


def _queue_full() -> UnavailableError:
    return UnavailableError("the server's queue is full; try again shortly")
