"""The routes."""

import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp

import stanchion
from stanchion.server import tokens
from stanchion.server.auth import RequireKey
from stanchion.server.chat import ChatCompletion
from stanchion.server.completions import Completion
from stanchion.server.config import ServerConfig
from stanchion.server.errors import error_body
from stanchion.server.exchange import Json
from stanchion.server.frontend import Frontend
from stanchion.server.messages import Message, count_tokens
from stanchion.server.responses import ModelResponse
from stanchion.server.transport import Endpoint, Handler, contain, error_response, json_response
from stanchion.types.errors import NotFoundError, RequestError

POST_ROUTES: dict[str, Handler] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": ChatCompletion,
    "/v1/responses": ModelResponse,
    "/v1/messages": Message,
    "/v1/messages/count_tokens": count_tokens,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def build_app(frontend: Frontend, config: ServerConfig, registry: CollectorRegistry) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    for path, handler in POST_ROUTES.items():
        app.router.routes.append(Route(path, Endpoint(frontend, handler), methods=["POST"]))
    _add_probes(app, frontend, registry)
    _add_models(app, frontend)

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(contain(error), request.scope)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        body = error_body(
            NotFoundError(f"{error.detail}: {request.method} {request.scope['path']}")
        )
        body["error"]["code"] = error.status_code
        return json_response(body, error.status_code, error.headers)

    return RequireKey(app, config.api_key) if config.api_key else app


def _add_probes(app: FastAPI, frontend: Frontend, registry: CollectorRegistry) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/ping", methods=["GET", "POST"])
    async def health() -> Response:
        return Response(status_code=200 if frontend.is_healthy else 503)

    @app.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> Response:
        return Response(status_code=200 if frontend.is_ready else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4")

    @app.get("/load")
    async def load() -> Response:
        return json_response({"server_load": frontend.open_requests})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": stanchion.__version__})


def _add_models(app: FastAPI, frontend: Frontend) -> None:
    created = int(time.time())

    async def card(name: str) -> Json:
        await frontend.loaded.wait()
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "stanchion",
            "root": frontend.engine.config.model,
            "parent": None,
            "max_model_len": frontend.engine.admission.max_length,
            "permission": [],
        }

    @app.get("/v1/models")
    async def models() -> Response:
        cards = [await card(name) for name in frontend.model_names]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(await card(frontend.model_name(name)))
