"""Follows each HTTP request to its last byte, for the log, the metrics and the traces."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stanchion.engine.reply import Reply
from stanchion.types.errors import RequestError

CLIENT_LEFT = 499  # nginx's status for a client that left before its answer began
NO_ROUTE = "none"


@dataclass(slots=True)
class Exchange:
    """A request, and what became of it. Its times are `time.monotonic()`'s."""

    scope: Scope
    route: str  # the pattern, so that clients cannot add values to a label
    started_at: float = field(default_factory=time.monotonic)
    seconds: float = 0.0
    status: int = CLIENT_LEFT
    id: str | None = None
    reply: Reply | None = None
    failure: RequestError | None = None  # a stream's comes after its status of 200

    @staticmethod
    def of(scope: Scope) -> "Exchange":
        exchange: Exchange = scope["exchange"]
        return exchange


Recorder = Callable[[Exchange], None]


class Observed:
    """Wraps the whole application, so that it sees what is refused before any route."""

    def __init__(self, app: ASGIApp, routes: Sequence[Route], recorders: Sequence[Recorder]):
        self._app, self._routes, self._recorders = app, routes, recorders

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        paths = (route.path for route in self._routes if route.matches(scope)[0] is not Match.NONE)
        exchange = scope["exchange"] = Exchange(scope, next(paths, NO_ROUTE))
        exchange.id = Headers(scope=scope).get("x-request-id")

        async def note_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, note_and_send)
        finally:
            del scope["exchange"]  # or an idle connection would keep the reply
            exchange.seconds = time.monotonic() - exchange.started_at
            for recorder in self._recorders:
                recorder(exchange)
