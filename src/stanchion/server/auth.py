"""The API key check. It wraps the whole application, so that no new route can miss it."""

import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from stanchion.server.exchange import Exchange
from stanchion.server.page import FILES
from stanchion.server.transport import error_response
from stanchion.types.errors import UnauthorizedError

OPEN_ROUTES = frozenset({"/health", "/ping", "/ready", "/metrics", "/load", *FILES})


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        scope["auth"] = self._known_key(Headers(scope=scope))
        if Exchange.of(scope).route not in OPEN_ROUTES and scope["auth"] is None:
            app = error_response(UnauthorizedError("the API key is missing or wrong"), scope)
        await app(scope, receive, send)

    def _known_key(self, headers: Headers) -> int | None:
        """Its place among the keys."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [
            token.strip() if scheme.lower() == "bearer" else "",
            headers.get("x-api-key", ""),
        ]
        for place, key in enumerate(self._keys):
            if any(hmac.compare_digest(offer.encode("latin-1"), key) for offer in offered):
                return place
        return None
