"""The routes."""

import time
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

import stanchion
from stanchion.api.config import ServerConfig
from stanchion.api.encoding import Json
from stanchion.api.errors import contain, error_body
from stanchion.api.routes import ROUTES
from stanchion.api.served import ServedModel
from stanchion.server.adapters import adapter_routes
from stanchion.server.auth import RequireKey
from stanchion.server.exchange import Exchange, Observed, Recorder
from stanchion.server.http_metrics import HttpMetrics
from stanchion.server.page import Latencies, page_routes
from stanchion.server.paths import Paths
from stanchion.server.request_log import RequestLog
from stanchion.server.state import ServerState
from stanchion.server.transport import Endpoint, error_response, id_header, json_response
from stanchion.types.errors import NotFoundError, RequestError


def build_app(
    state: ServerState,
    config: ServerConfig,
    registry: CollectorRegistry,
    others: Sequence[Recorder],
) -> ASGIApp:
    """Each wrapper sees a request before those made above it."""
    posts = [
        Route(path, Endpoint(state, route), methods=["POST"]) for path, route in ROUTES.items()
    ]
    latencies = Latencies()
    routes = [*posts, *_probes(state, registry), *_models(state), *page_routes(state, latencies)]
    if config.runtime_lora_updating:
        routes += adapter_routes(state)
    app: ASGIApp = Starlette(
        routes=routes, exception_handlers={RequestError: _refuse, HTTPException: _no_route}
    )
    if config.api_key:
        app = RequireKey(app, config.api_key)
    if config.allowed_origins:  # a browser's preflight request carries no key
        app = CORSMiddleware(
            app,
            allow_origins=[origin.rstrip("/") for origin in config.allowed_origins],
            allow_methods=config.allowed_methods,
            allow_headers=config.allowed_headers,
            allow_credentials=config.allow_credentials,
            expose_headers=("x-request-id", "retry-after", "x-should-retry"),
        )
    recorders = HttpMetrics(registry).record, RequestLog(config).record, latencies.record, *others
    return Paths(Observed(app, routes, recorders), routes, config.root_path)


async def _refuse(request: Request, error: Exception) -> Response:
    return error_response(contain(error), request.scope)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    failure = NotFoundError(f"{error.detail}: {request.method} {request.scope['path']}")
    exchange = Exchange.of(request.scope)
    exchange.failure, body = failure, error_body(failure)
    body["error"]["code"] = error.status_code
    return json_response(
        body, error.status_code, dict(error.headers or {}) | id_header(exchange.id)
    )


def _probes(state: ServerState, registry: CollectorRegistry) -> list[Route]:
    async def health(request: Request) -> Response:
        return Response(status_code=200 if state.is_healthy else 503)

    async def ready(request: Request) -> Response:
        return Response(status_code=200 if state.is_ready else 503)

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4")

    async def load(request: Request) -> Response:
        return json_response({"server_load": state.open_requests})

    async def version(request: Request) -> Response:
        return json_response({"version": stanchion.__version__})

    return [
        Route("/health", health),
        Route("/ping", health, methods=["GET", "POST"]),
        Route("/ready", ready),
        Route("/metrics", metrics),
        Route("/load", load),
        Route("/version", version),
    ]


def _models(state: ServerState) -> list[Route]:
    created = int(time.time())

    def card(model: ServedModel, name: str) -> Json:
        adapter = model.engine.adapters.named.get(name)
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "stanchion",
            "root": adapter.path if adapter else model.engine.config.model,
            "parent": model.names[0] if adapter else None,
            "max_model_len": model.engine.admission.max_length,
            "permission": [],
        }

    async def all_cards(request: Request) -> Response:
        await state.loaded.wait()
        model = state.service.model
        cards = [card(model, name) for name in (*model.names, *model.engine.adapters.named)]
        return json_response({"object": "list", "data": cards})

    async def one_card(request: Request) -> Response:
        await state.loaded.wait()
        model, name = state.service.model, request.path_params["name"]
        model.adapter(name)  # refuses an unknown one
        return json_response(card(model, model.name(name)))

    return [Route("/v1/models", all_cards), Route("/v1/models/{name:path}", one_card)]
