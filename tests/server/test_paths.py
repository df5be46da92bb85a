"""Which route a path means, behind a proxy that strips its prefix or keeps it."""

import pytest
from prometheus_client import CollectorRegistry
from starlette.testclient import TestClient

from stanchion.api.config import ServerConfig
from stanchion.server.app import build_app
from stanchion.server.state import ServerState


def app_with(**settings):
    """Its client, and the routes that it has reached. It refuses each POST, so needs no model."""
    state, reached = ServerState(1, 16 << 20), []
    state.draining = True
    recorders = [lambda exchange: reached.append(exchange.route)]
    app = build_app(state, ServerConfig(**settings), CollectorRegistry(), recorders)
    return TestClient(app, follow_redirects=False), reached


@pytest.mark.parametrize("root", ["", "/llm", "/v1", "/rerank", "/v1/models/small"])
def test_a_route_answers_with_or_without_the_prefix_and_a_last_slash(root):
    client, reached = app_with(root_path=root)
    for route in ("/v1/completions", "/rerank"):
        for path in (route, root + route, f"{root}{route}/"):
            assert (client.post(path).status_code, reached.pop()) == (503, route)
    assert client.get(f"{root}/").headers["content-type"].startswith("text/html")


def test_a_last_slash_changes_no_routes_need_of_the_key():
    client, reached = app_with(api_key=("secret",))
    assert client.get("/metrics/").status_code == client.get("/health/").status_code == 200
    assert (client.get("/v1/models/").status_code, reached.pop()) == (401, "/v1/models")
    assert client.get("/v1/models/folder/").status_code == 401
