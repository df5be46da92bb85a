"""The API key check. It wraps the whole application, so that no new route can miss it."""

import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from stanchion.server.transport import error_response
from stanchion.types.errors import UnauthorizedError

OPEN_PATHS = frozenset({"/health", "/ping", "/ready", "/metrics", "/load"})


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] not in OPEN_PATHS and not self._has_key(Headers(scope=scope)):
            app = error_response(UnauthorizedError("the API key is missing or wrong"), scope)
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [
            token.strip() if scheme.lower() == "bearer" else "",
            headers.get("x-api-key", ""),
        ]
        return any(
            hmac.compare_digest(offer.encode("latin-1"), key)
            for offer in offered
            for key in self._keys
        )
