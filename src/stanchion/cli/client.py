"""A small client for any server that speaks OpenAI's API."""

import json
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from stanchion.types.errors import CommandError

Json = dict[str, Any]


class ServerError(CommandError):
    """The server could not be reached, refused the request, or broke off its reply."""


class ApiClient:
    """Each request has a connection of its own, so that no pool stands in a benchmark's way."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._tls = ssl.create_default_context()  # slow to make
        self._headers = {"Content-Type": "application/json"}
        key = api_key or os.environ.get("OPENAI_API_KEY") or os.environ.get("VLLM_API_KEY", "")
        if key := key.strip():
            if not (key.isascii() and key.isprintable()):  # httpx's own refusal would quote it
                raise CommandError("the API key holds a character that is not printable ASCII")
            self._headers["Authorization"] = f"Bearer {key}"

    def first_model(self) -> Json:
        with self._request("GET", "/v1/models", None) as response:
            cards = json.loads(response.read()).get("data")
        if not cards:
            raise ServerError(f"{self.url} lists no model")
        return dict(cards[0])

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        with self._request("POST", path, json.dumps(body | {"stream": True})) as response:
            is_finished = False
            for line in _lines(response):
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
    def _request(self, method: str, path: str, body: str | None) -> Iterator[httpx.Response]:
        settings: Json = {"timeout": None, "verify": self._tls, "trust_env": False}
        try:
            with httpx.stream(
                method, self.url + path, content=body, headers=self._headers, **settings
            ) as response:
                if response.status_code != 200:
                    raise ServerError(f"HTTP {response.status_code}: {_refusal(response.read())}")
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise ServerError(f"cannot talk to {self.url}: {error}") from None


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own lines also end at U+2028, which other servers send raw inside JSON."""
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from lines
    yield rest


def _refusal(body: bytes) -> str:
    try:
        return _message(json.loads(body))
    except (ValueError, AttributeError):
        return body[:200].decode(errors="replace")


def _message(body: Json) -> str:
    error = body.get("error", body)
    return str(error.get("message", error) if isinstance(error, dict) else error)
