"""Takes one request from its body to the last byte of its reply."""

import asyncio
import logging
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Self

import msgspec

from stanchion.api.body import parsed_bytes
from stanchion.api.budget import Reservation
from stanchion.api.encoding import Json, encode, event
from stanchion.api.errors import contain
from stanchion.api.pictures.fetch import linked_parts
from stanchion.api.responder import Responder, Result
from stanchion.api.routes import Route
from stanchion.api.service import Service
from stanchion.engine.reply import Reply
from stanchion.types.errors import RequestError

log = logging.getLogger(__name__)

CHUNK_BYTES = 64 << 10
INLINE_ENTRIES = 1024  # tokens and logprobs that are quicker to write than to hand to a thread
ENTRY_BYTES = 32  # roughly, as written
KEEP_ALIVE_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Arrival:
    """A request as it arrived."""

    body: bytes
    read: Callable[[bytes], tuple[Route, Json]]  # parses the body, off the event loop
    id: str | None = None
    client: Hashable = None
    on_start: Callable[[], object] = lambda: None  # from then on its own memory covers the body


class Chunk(msgspec.Struct, gc=False):
    data: bytes
    is_last: bool


class Answer:
    """Use it in a `with` block, which holds the request's memory and ends its work.

    Call `admit`, and then read `chunks`. A request that must wait for memory keeps only its body
    meanwhile, and is prepared again when its turn comes.
    """

    def __init__(self, service: Service, arrival: Arrival) -> None:
        self._service, self._arrival = service, arrival
        self._held, self._spare_id = ExitStack(), uuid.uuid4().hex
        self._responder: Responder | None = None
        self.reply: Reply | None = None
        self.failure: RequestError | None = None  # that a stream has worded as an event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    async def admit(self) -> None:
        """Check the request, and join the queue for memory. Raises RequestError."""
        responder = await self._prepare()
        self.id, self.is_stream, self._ping = responder.id, responder.stream, responder.ping
        size = self._service.bytes_for(responder.jobs, self._body_bytes, self.is_stream)
        memory = self._service.reserve(responder.jobs, size, self._arrival.client)
        self._memory = self._held.enter_context(memory)
        self._responder = responder if memory.granted.is_set() else None

    async def start(self) -> tuple[Responder, Reply]:
        """Wait for memory and begin to generate. `chunks` does so too, if need be."""
        await self._memory.granted.wait()
        responder = self._responder = self._responder or await self._prepare(self._memory)
        if self.reply is None:
            self._arrival.on_start()
            service, jobs = self._service, responder.jobs
            reply = await service.submit(jobs, self._memory, self._body_bytes)
            self.reply = self._held.enter_context(reply)
            if jobs and service.model.config.enable_log_requests:
                tokens = sum(len(job.prompt) for job in jobs)
                log.info("Received request %s: %d prompt tokens", ascii(self.id)[1:-1], tokens)
        return responder, self.reply

    def chunks(self) -> AsyncGenerator[Chunk, None]:
        """A failure is raised if it comes before the first chunk. Later, a stream words it."""
        return self._stream() if self.is_stream else self._whole()

    async def _prepare(self, granted: Reservation | None = None) -> Responder:
        arrival, service, pictures = self._arrival, self._service, self._service.model.pictures
        fetcher, lane = pictures and pictures.fetcher, service.lanes.for_body(len(arrival.body))

        def read() -> Responder | tuple[Json, list[Json]]:
            self._route, fields = arrival.read(arrival.body)
            self._body_bytes = parsed_bytes(arrival.body)
            links = list(linked_parts(fields)) if fetcher else []
            return (fields, links) if links else handle(fields)

        def handle(fields: Json) -> Responder:
            id_ = arrival.id or (None if fields.get("request_id") else self._spare_id)
            result = self._route.handler(service.model, fields, id_)
            return result if isinstance(result, Responder) else Result(result)

        prepared = await lane.run(read, arrival.client)
        if isinstance(prepared, Responder):
            return prepared
        assert fetcher
        fields, links = prepared
        # A host may be slow, so meanwhile the parsed body counts too.
        with service.budget.reserve(0, client=arrival.client) as spare:
            memory = granted or spare
            await fetcher.fill(links, lambda size: memory.cover(self._body_bytes + size))
            lane = service.lanes.for_body(memory.size)
            return await lane.run(lambda: handle(fields), arrival.client)

    async def _whole(self) -> AsyncGenerator[Chunk, None]:
        responder, reply = await self.start()
        await reply.finished()

        def pieces() -> Iterator[bytes]:
            yield from encode(responder.whole(reply.choices()))

        async for chunk in self._write(pieces(), self._repeated(reply)):
            yield chunk

    async def _stream(self) -> AsyncGenerator[Chunk, None]:
        starting, has_begun = asyncio.create_task(self.start()), False
        try:
            while not (await asyncio.wait([starting], timeout=KEEP_ALIVE_SECONDS))[0]:
                has_begun = True
                yield Chunk(self._ping, False)
            responder, reply = starting.result()
        except Exception as error:
            if not has_begun:
                raise
            self.failure = contain(error)
            body = self._route.error_body(self.failure)
            yield Chunk(b"".join(event(body, body.get("type"))), True)
            return
        finally:
            starting.cancel()
        yield Chunk(b"", False)
        clock = asyncio.get_running_loop().time
        deadline = clock() + KEEP_ALIVE_SECONDS
        try:
            while not reply.is_all_taken:
                await reply.news(deadline)
                deltas, entries = reply.take(INLINE_ENTRIES // 2)
                pieces = chain.from_iterable(map(responder.events, deltas))
                # As `_write` does, but without a generator for each token.
                is_quick, is_written = entries <= INLINE_ENTRIES, False
                while not is_written:
                    chunk = _gather(pieces) if is_quick else await self._gather_aside(pieces)
                    is_quick, is_written = False, chunk.is_last
                    if chunk.data:
                        deadline = clock() + KEEP_ALIVE_SECONDS
                        yield Chunk(chunk.data, False)
                if clock() >= deadline:  # also while tokens come that give no event
                    deadline = clock() + KEEP_ALIVE_SECONDS
                    yield Chunk(b"".join(responder.keep_alive()), False)
            await reply.finished()
        except Exception as error:
            self.failure = contain(error)
        async for chunk in self._write(responder.last_events(self.failure), self._repeated(reply)):
            yield chunk

    def _repeated(self, reply: Reply) -> int:
        """The entries in a text that may repeat all of the request and of the reply."""
        return reply.entries + len(self._arrival.body) // ENTRY_BYTES

    async def _write(self, pieces: Iterator[bytes], entries: int) -> AsyncIterator[Chunk]:
        """Each chunk is made only when the one before it has been taken."""
        chunk = _gather(pieces) if entries <= INLINE_ENTRIES else await self._gather_aside(pieces)
        yield chunk
        while not chunk.is_last:
            yield (chunk := await self._gather_aside(pieces))

    async def _gather_aside(self, pieces: Iterator[bytes]) -> Chunk:
        return await self._service.lanes.replies.run(lambda: _gather(pieces), self._arrival.client)


def _gather(pieces: Iterator[bytes]) -> Chunk:
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) >= CHUNK_BYTES:
            return Chunk(bytes(data), False)
    return Chunk(bytes(data), True)
