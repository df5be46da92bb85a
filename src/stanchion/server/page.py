"""The page at `/`: its files, and the status that it polls."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stanchion.api.encoding import Json
from stanchion.engine.status import ReplicaStatus
from stanchion.server.exchange import Exchange
from stanchion.server.state import ServerState
from stanchion.server.transport import json_response

STATIC = Path(__file__).with_name("static")
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
FILES: Mapping[str, Path] = {
    "/" if path.suffix == ".html" else f"/static/{path.name}": path
    for path in STATIC.iterdir()
    if path.suffix in MEDIA_TYPES
}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to parse any string as HTML
    "trusted-types 'none'",
)
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@dataclass(slots=True)
class Latencies:
    """Running totals over the requests that have ended."""

    first_tokens: int = 0
    first_token_seconds: float = 0
    later_tokens: float = 0
    later_token_seconds: float = 0

    def record(self, exchange: Exchange) -> None:
        reply = exchange.reply
        if reply is None or reply.first_token_at is None or reply.last_token_at is None:
            return
        self.first_tokens += 1
        self.first_token_seconds += reply.first_token_at - exchange.started_at
        later = reply.generated / sum(job.params.n for job in reply.jobs) - 1  # of a mean choice
        if later > 0:
            self.later_tokens += later
            self.later_token_seconds += reply.last_token_at - reply.first_token_at


def page_routes(state: ServerState, latencies: Latencies) -> list[Route]:
    async def status(request: Request) -> Response:
        return json_response(_status(state, latencies), headers={"cache-control": "no-store"})

    return [*(_file(url, path) for url, path in FILES.items()), Route("/status", status)]


def _file(url: str, path: Path) -> Route:
    content = path.read_bytes()

    async def send(request: Request) -> Response:
        return Response(content, headers=HEADERS, media_type=MEDIA_TYPES[path.suffix])

    return Route(url, send)


def _status(state: ServerState, latencies: Latencies) -> Json:
    """Running totals: the page takes the rates, so that no viewer costs the server any state."""
    if not state.loaded.is_set():
        return {"state": "loading"}
    service = state.service
    status = service.engine.status()
    unplaced = status.held_back + len(service.budget.waiting)
    return {
        "state": _state(state),
        "time": time.monotonic(),
        "takes_pictures": service.model.takes_pictures,
        "waiting": sum(replica.waiting for replica in status.replicas) + unplaced,
        "latencies": asdict(latencies),
        "replicas": list(map(_replica, status.replicas)),
    }


def _state(state: ServerState) -> str:
    if not state.is_healthy:
        return "failed"
    if state.draining:
        return "draining"
    return "ready" if state.is_ready else "restarting"


def _replica(replica: ReplicaStatus) -> Json:
    return {
        "is_up": replica.is_up,
        "running": replica.running,
        "cache_usage": replica.cache_usage,
        "restarts": replica.stats.worker_restarts,
        "prefix_queries": replica.stats.prefix_queries,
        "prefix_hits": replica.stats.prefix_hits,
        **asdict(replica.served),
    }
