"""What every route shares: the engine, the model's names, and the bounds on waiting work."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import stanchion
from stanchion.engine.admission import Job
from stanchion.engine.engine import Engine
from stanchion.engine.fingerprint import digest
from stanchion.engine.reply import Reply
from stanchion.server.body import convert
from stanchion.server.config import ServerConfig
from stanchion.server.schemas import Body, ChatBody
from stanchion.text.template import Chat
from stanchion.text.tools import FORMATS, format_of
from stanchion.types.config import DTYPES, EngineConfig
from stanchion.types.errors import (
    InvalidRequestError,
    NotFoundError,
    UnavailableError,
)

log = logging.getLogger(__name__)

T = TypeVar("T")
B = TypeVar("B", bound=Body)

LARGE_BYTES = 64 << 10
MAX_HELD_BYTES = 512 << 20  # of bodies that are being read, prepared or answered
MAX_HELD_TOKENS = 64_000_000  # in the prompts of unfinished choices


class Frontend:
    def __init__(self, engine_config: EngineConfig, config: ServerConfig) -> None:
        self.config = config
        self.model_names = config.served_model_name or (engine_config.model,)
        self.draining = False
        self.loaded = asyncio.Event()
        self.open_requests = 0
        self._capacity = engine_config.max_num_seqs + config.max_num_queued_reqs
        self._held_bytes = 0
        # Large jobs queue among themselves, so that they never hold up small ones.
        self._small, self._large = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._grammars = ThreadPoolExecutor(2)

    def attach(self, engine: Engine) -> None:
        """Until now only the probes can be answered."""
        self.engine, config, text = engine, self.config, engine.text
        self.sampling_defaults = text.sampling_defaults | config.sampling_overrides
        if self.sampling_defaults:
            log.info("Sampling defaults for what a request leaves out: %s", self.sampling_defaults)
        named = FORMATS.get(config.tool_call_parser or "")
        self.tool_format = named or format_of(text.template.sources.values())
        backend, dtype = engine.device.backend, engine.config.dtype
        # What `auto` means is up to the back end, and known here only for the native one.
        dtype = dtype if dtype == "auto" and backend != "native" else DTYPES[dtype]
        causes = digest(
            text.digest,
            [backend, dtype, engine.config.quantization],
            [self.sampling_defaults, config.default_chat_template_kwargs],
            [self.tool_format and self.tool_format.opener, bool(config.reasoning_parser)],
        )
        self.fingerprint = f"stanchion-{stanchion.__version__}-{causes[:12]}"
        self.loaded.set()

    @property
    def is_healthy(self) -> bool:
        return not self.loaded.is_set() or self.engine.failure is None

    @property
    def is_ready(self) -> bool:
        serving = self.loaded.is_set() and self.is_healthy and not self.draining
        return serving and self.engine.worker_is_up

    @contextmanager
    def seat(self) -> Iterator[Callable[[int], None]]:
        """Held for the life of a request, which reports its body's bytes as they arrive.

        Raises UnavailableError if there is no seat, or no room for the bytes.
        """
        if self.draining:
            raise UnavailableError("the server is shutting down")
        if self.open_requests >= self._capacity:
            raise _queue_full()
        body_bytes = 0

        def hold(count: int) -> None:
            nonlocal body_bytes
            body_bytes += count
            self._held_bytes += count
            if body_bytes > LARGE_BYTES and self._held_bytes > MAX_HELD_BYTES:
                raise _queue_full()

        self.open_requests += 1
        try:
            yield hold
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

    async def compile_grammar(self, jobs: list[Job]) -> None:
        """In a lane of its own, so that a slow grammar holds up only other new grammars."""
        if (grammar := jobs[0].grammar) and not grammar.is_compiled:
            await asyncio.get_running_loop().run_in_executor(self._grammars, grammar.compile)

    def template_variables(self, body: ChatBody) -> dict[str, Any]:
        variables = dict(self.config.default_chat_template_kwargs)
        if effort := body.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return variables | body.chat_template_kwargs

    def render(self, body: ChatBody) -> str:
        ending = body.add_generation_prompt, body.continue_final_message
        variables = self.template_variables(body)
        chat = Chat(body.messages, body.tools, body.documents, *ending, variables)
        return self.engine.text.template.render(chat)

    def parse(self, fields: dict[str, Any], schema: type[B]) -> B:
        for name, harmless in schema.unsupported.items():
            if fields.get(name) not in (None, *harmless):
                raise InvalidRequestError(f"{name} is not supported", name)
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
