"""Carries one POST from its first byte to its last, and stops its work if the client leaves."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stanchion.engine.generation import Delta
from stanchion.engine.reply import Reply
from stanchion.server.body import parse_json
from stanchion.server.errors import anthropic_error_body, error_body, error_headers
from stanchion.server.exchange import Exchange, Json
from stanchion.server.frontend import LARGE_BYTES, Frontend
from stanchion.types import limits
from stanchion.types.errors import (
    BodyTooLargeError,
    InvalidRequestError,
    RequestError,
    RequestFaultError,
)

log = logging.getLogger(__name__)

# Takes the body's fields and the client's request id. Gives the answer, or what will generate it.
Handler = Callable[[Frontend, Json, str | None], Exchange | Json]

# A client that sends or reads nothing for this long loses its seat.
CLIENT_SECONDS = 300
BYTES_PER_LOGPROB = 64
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


def json_response(
    content: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_response(error: RequestError, scope: Scope) -> Response:
    word = anthropic_error_body if scope["path"].startswith("/v1/messages") else error_body
    return json_response(word(error), error.status, error_headers(error))


def contain(error: Exception) -> RequestError:
    """A bug while serving a request ends that request alone."""
    if isinstance(error, RequestError):
        return error
    log.error("A request failed unexpectedly", exc_info=error)
    return RequestFaultError(f"the request failed unexpectedly ({type(error).__name__})")


class Endpoint:
    """An ASGI application for one POST route."""

    def __init__(self, frontend: Frontend, handler: Handler) -> None:
        self._frontend, self._handler = frontend, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)

        async def answer(body: bytes, seat: ExitStack) -> None:
            with seat:  # given up with the last byte, so that the client's next /load sees it
                await self._answer(request, body, send)

        try:
            _check_headers(request)
            with ExitStack() as seat:
                hold = seat.enter_context(self._frontend.seat())
                await _until_disconnect(answer(await _read(request, hold), seat), receive)
        except (ClientDisconnect, TimeoutError):
            return
        except Exception as error:
            await error_response(contain(error), scope)(scope, receive, send)

    async def _answer(self, request: Request, body: bytes, send: Send) -> None:
        frontend, request_id = self._frontend, request.headers.get("x-request-id")

        def prepare() -> Exchange | Response:
            result = self._handler(frontend, parse_json(body), request_id)
            return result if isinstance(result, Exchange) else json_response(result)

        await frontend.loaded.wait()
        prepared = await frontend.offload(len(body), prepare)
        if isinstance(prepared, Response):
            return await prepared(request.scope, request.receive, send)
        exchange, headers = prepared, {"x-request-id": ascii(prepared.id)[1:-1]}
        await frontend.compile_grammar(exchange.jobs)
        if frontend.config.enable_log_requests:
            tokens = sum(len(job.prompt) for job in exchange.jobs)
            log.info("Received request %s: %d prompt tokens", headers["x-request-id"], tokens)
        with frontend.submit(exchange.jobs) as reply:
            if exchange.stream:
                return await self._stream(exchange, reply, headers, send)
            choices = await reply.choices()
        response = await frontend.offload(
            sum(map(wording_bytes, choices)),
            lambda: json_response(exchange.whole(choices), 200, headers),
        )
        return await response(request.scope, request.receive, send)

    async def _stream(
        self, exchange: Exchange, reply: Reply, headers: dict[str, str], send: Send
    ) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            async with asyncio.timeout(CLIENT_SECONDS):
                await send({"type": "http.response.body", "body": data, "more_body": more})

        raw_headers = [*STREAM_HEADERS, *((k.encode(), v.encode()) for k, v in headers.items())]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        failure = None
        try:
            async for delta in reply:
                await write(await self._events(exchange, delta))
        except TimeoutError:
            raise
        except Exception as error:
            failure = contain(error)
        await write(exchange.last_events(failure), more=False)

    async def _events(self, exchange: Exchange, delta: Delta) -> bytes:
        if (size := wording_bytes(delta)) > LARGE_BYTES:
            return await self._frontend.offload(size, lambda: exchange.events(delta))
        return exchange.events(delta)


def wording_bytes(delta: Delta) -> int:
    """Roughly the bytes that it takes to word."""
    scored = (part for part in (delta.prompt_scores, delta.tokens) if part)
    return BYTES_PER_LOGPROB * sum(len(part) * (1 + len(part[0].top_ids)) for part in scored)


def _check_headers(request: Request) -> None:
    media_type = request.headers.get("content-type", "application/json").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise InvalidRequestError("the Content-Type must be application/json")
    if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
        raise _too_large()


async def _read(request: Request, hold: Callable[[int], None]) -> bytes:
    body = bytearray()
    async with asyncio.timeout(CLIENT_SECONDS):
        async for chunk in request.stream():
            hold(len(chunk))
            body += chunk
            if len(body) > limits.MAX_BODY_BYTES:
                raise _too_large()
    return bytes(body)


def _too_large() -> BodyTooLargeError:
    return BodyTooLargeError(f"the body is larger than the limit of {limits.MAX_BODY_BYTES} bytes")


async def _until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    # With the body read, the only message left to receive is the disconnect.
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        if working.cancel():
            await asyncio.wait([working])
    if not working.cancelled():
        working.result()
