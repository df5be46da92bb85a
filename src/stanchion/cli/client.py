"""A small client for any server that speaks OpenAI's API."""

import http.client
import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from stanchion.types.errors import StartupError

Json = dict[str, Any]

CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


class ServerError(StartupError):
    """The server could not be reached, refused the request, or broke off its reply."""


class Client:
    """Each request has a connection of its own, so any thread may call it."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if key := api_key or os.environ.get("OPENAI_API_KEY") or os.environ.get("VLLM_API_KEY"):
            self._headers["Authorization"] = f"Bearer {key}"

    def first_model(self) -> Json:
        with self._request("GET", "/v1/models", None) as response:
            cards = json.load(response).get("data")
        if not cards:
            raise ServerError(f"{self.url} lists no model")
        return dict(cards[0])

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        with self._request("POST", path, json.dumps(body | {"stream": True})) as response:
            is_finished = False
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                if line[5:].strip() == b"[DONE]":
                    return
                event = json.loads(line[5:])
                if "error" in event:
                    raise ServerError(_message(event))
                is_finished |= any(c.get("finish_reason") for c in event.get("choices") or ())
                yield event
            if not is_finished:
                raise ServerError("the stream ended before the reply did")

    @contextmanager
    def _request(
        self, method: str, path: str, body: str | None
    ) -> Iterator[http.client.HTTPResponse]:
        try:
            parts = urlsplit(self.url)
            if parts.scheme not in CONNECTIONS:
                raise ValueError("the URL must start with http:// or https://")
            with closing(CONNECTIONS[parts.scheme](parts.netloc)) as connection:
                connection.request(method, parts.path + path, body, self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    raise ServerError(f"HTTP {response.status}: {_refusal(response.read())}")
                yield response
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise ServerError(f"cannot talk to {self.url}: {error}") from None


def _refusal(body: bytes) -> str:
    try:
        return _message(json.loads(body))
    except (ValueError, AttributeError):
        return body[:200].decode(errors="replace")


def _message(body: Json) -> str:
    error = body.get("error", body)
    return str(error.get("message", error) if isinstance(error, dict) else error)
