"""Carries one POST from its first byte to its last, and stops its work if the client leaves."""

import asyncio
from collections.abc import Awaitable, Hashable, Mapping
from contextlib import ExitStack, aclosing

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from stanchion.api.answer import Answer, Arrival, Chunk
from stanchion.api.body import parse_json
from stanchion.api.encoding import Json
from stanchion.api.errors import contain, error_body
from stanchion.api.routes import ROUTES, Route
from stanchion.server.bodies import check_headers, read_body, skip_body
from stanchion.server.exchange import Exchange
from stanchion.server.pacer import Pacer
from stanchion.server.state import ServerState
from stanchion.types.errors import (
    RequestError,
    RequestFaultError,
    RequestTimeoutError,
    UnavailableError,
)

ERROR_HEADERS: dict[type[RequestError], dict[str, str]] = {
    UnavailableError: {"retry-after": "1"},
    # Without this, OpenAI's clients would carry the request to two more replicas.
    RequestFaultError: {"x-should-retry": "false"},
    RequestTimeoutError: {"connection": "close"},
}
MOST_ID_CHARS = 300  # a proxy refuses a reply whose head is long
STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}


def json_response(
    content: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_response(error: RequestError, scope: Scope) -> Response:
    exchange = Exchange.of(scope)
    exchange.failure, route = error, ROUTES.get(exchange.route)
    body = route.error_body(error) if route else error_body(error)
    headers = ERROR_HEADERS.get(type(error), {}) | id_header(exchange.id)
    return json_response(body, error.status, headers)


class Endpoint:
    """An ASGI application for one POST route."""

    def __init__(self, state: ServerState, route: Route) -> None:
        self._state, self._route, self._departures = state, route, Pacer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, state = Request(scope, receive), self._state
        client, exchange = _client(request), Exchange.of(scope)
        try:
            check_headers(request)
            if state.draining:
                await skip_body(request)
            with ExitStack() as held:
                held.enter_context(state.request())
                body_memory = held.enter_context(ExitStack())
                arrival = Arrival(
                    await read_body(request, state.bodies, client, body_memory),
                    lambda body: (self._route, parse_json(body)),
                    exchange.id,
                    client,
                    on_start=body_memory.close,
                )
                held.enter_context(state.place(client))
                answering = self._answer(arrival, exchange, held, send)
                await _until_disconnect(answering, receive, self._departures)
        except ClientDisconnect:
            return
        except Exception as error:
            response = error_response(contain(error), scope)
            if state.draining:  # or a retry would come back here, and not to another server
                response.headers["connection"] = "close"
            await response(scope, receive, send)

    async def _answer(
        self, arrival: Arrival, exchange: Exchange, held: ExitStack, send: Send
    ) -> None:
        await self._state.loaded.wait()
        # All is given up with the last byte, so that the client's next /load sees it.
        with held, Answer(self._state.service, arrival) as answer:
            await answer.admit()
            try:
                await _send_answer(answer, send)
            finally:
                exchange.id, exchange.reply = answer.id, answer.reply
                exchange.failure = answer.failure


async def _send_answer(answer: Answer, send: Send) -> None:
    async with aclosing(answer.chunks()) as chunks:
        first = await anext(chunks)
        headers = [(k.encode(), v.encode()) for k, v in _headers(answer, first).items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            await send(_message(first))
            async for chunk in chunks:
                await send(_message(chunk))
        except Exception as error:
            answer.failure = contain(error)  # too late for a status: the connection closes


def _client(request: Request) -> Hashable:
    """Its address, or the one that a trusted proxy passed on, and its key."""
    return request.client and request.client.host, request.scope.get("auth")


def _headers(answer: Answer, first: Chunk) -> dict[str, str]:
    headers = id_header(answer.id)
    if answer.is_stream:
        return headers | STREAM_HEADERS
    length = {"content-length": str(len(first.data))} if first.is_last else {}
    return headers | length | {"content-type": "application/json"}


def id_header(id_: str | None) -> dict[str, str]:
    return {"x-request-id": ascii(id_[:MOST_ID_CHARS])[1:-1]} if id_ else {}


def _message(chunk: Chunk) -> Message:
    return {"type": "http.response.body", "body": chunk.data, "more_body": not chunk.is_last}


async def _until_disconnect(work: Awaitable[None], receive: Receive, departures: Pacer) -> None:
    # With the body read, the only message left to receive is the disconnect.
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    leaving.add_done_callback(lambda _: None if working.done() else departures.call(working.cancel))
    try:
        await working
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
    finally:
        leaving.cancel()
