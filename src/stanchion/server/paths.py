"""Finds the route that a path means, whatever a proxy has done to it."""

from collections.abc import Sequence

from starlette.responses import RedirectResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send


class Paths:
    """Some proxies strip the prefix and some do not, and probes go around them all."""

    def __init__(self, app: ASGIApp, routes: Sequence[Route], root: str) -> None:
        self._app, self._routes, self._root = app, routes, root
        self._fixed = {route.path for route in routes if not route.param_convertors}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, root, path = self._app, self._root, scope["path"]
        # A route may itself begin as the prefix does, as with /v1 or /rerank.
        if path.startswith(f"{root}/") and (route := self._route(path.removeprefix(root))):
            scope.update(path=root + route, root_path=root)
        elif route := self._route(path):
            scope["path"] = route
        elif path == root:  # the page's addresses are relative
            app = RedirectResponse(f"{root}/")
        await app(scope, receive, send)

    def _route(self, path: str) -> str | None:
        """A slash at the end is dropped, since a redirect would lose what a proxy has stripped."""
        if (bare := path.rstrip("/")) in self._fixed:
            return bare
        return path if any(route.path_regex.match(path) for route in self._routes) else None
