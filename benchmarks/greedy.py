"""Clients that do their worst inside the limits, for the latency benchmark and the soak."""

import base64
import io
import json
import resource
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from PIL import Image

from benchmarks.serving import Server

COMPLETE, CHAT, EMBED = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
ENDLESS = {"ignore_eos": True, "max_tokens": 4000}
WORDS = r"(\w{1,50} ){1,200}"  # each token leads to new states of the lexer
SCORED = HELLO | {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}


@dataclass(frozen=True)
class Greed:
    path: str
    body: Callable[[], dict[str, Any]]
    connections: int = 1
    stall: float | None = 0  # seconds before it reads each reply and asks again; None never reads
    share_sent: float = 1
    seconds: float = 4  # to watch it for
    shows_images: bool = False

    def request(self) -> bytes:
        body = json.dumps(self.body(), separators=(",", ":")).encode()
        head = f"POST {self.path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
        head += "X-Forwarded-For: greedy\r\n"  # as a local proxy names a client
        whole = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
        return whole[: int(len(whole) * self.share_sent)]


def _words(count: int) -> list[str]:
    return [f"word{number}" for number in range(count)]


def _prompt(length: int) -> list[int]:
    return [100 + number % 200 for number in range(length)]


def chat_of_images(count: int, side: int) -> dict[str, Any]:
    """Plain JPEGs, so small that many fit a body. A byte after the end makes each a new one."""
    Image.new("RGB", (side, side), "teal").save(file := io.BytesIO(), "JPEG", optimize=True)
    files = (base64.b64encode(file.getvalue() + bytes([number])) for number in range(count))
    urls = (f"data:image/jpeg;base64,{data.decode()}" for data in files)
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1}


# Sized for a context of 32,768 tokens.
CASES = {
    "wide logprobs": Greed(CHAT, lambda: SCORED | {"n": 1024, "max_tokens": 300}),
    "wide prompts": Greed(COMPLETE, lambda: ENDLESS | {"prompt": list("abc"), "n": 1024}),
    "every seat": Greed(COMPLETE, lambda: ENDLESS | {"prompt": "a", "n": 256, "priority": 1}),
    "many wide": Greed(COMPLETE, lambda: ENDLESS | {"prompt": list("abcd"), "n": 1024}, 16, None),
    "many middling": Greed(COMPLETE, lambda: {"prompt": "a", "n": 512}, 400, None),
    "many narrow": Greed(COMPLETE, lambda: ENDLESS | {"prompt": "a"}, 2400, None),
    "many open-ended": Greed(
        CHAT, lambda: HELLO | {"n": 2, "ignore_eos": True}, 2000, None, seconds=8
    ),
    "unread replies": Greed(
        CHAT, lambda: SCORED | {"n": 64, "max_tokens": 20}, 100, None, seconds=10
    ),
    "stalled stream": Greed(
        CHAT, lambda: SCORED | {"n": 32, "max_tokens": 4000, "stream": True}, stall=5, seconds=12
    ),
    "long prompt": Greed(
        COMPLETE, lambda: {"prompt": _prompt(32_000), "prompt_logprobs": 0}, seconds=20
    ),
    "wide long prompt": Greed(COMPLETE, lambda: {"prompt": _prompt(32_000), "n": 256}, seconds=15),
    "bad words": Greed(
        COMPLETE, lambda: ENDLESS | {"prompt": "a", "n": 64, "bad_words": _words(1023)}
    ),
    "wide grammar": Greed(
        COMPLETE, lambda: {"prompt": list("abcd"), "n": 1024, "guided_regex": WORDS}, seconds=10
    ),
    "refused grammar": Greed(
        COMPLETE, lambda: {"prompt": "a", "guided_regex": "(a{1000}){1000}["}, 4
    ),
    "16 MB of ids": Greed(COMPLETE, lambda: {"prompt": [1] * 8_000_000}, 2, seconds=8),
    "16 MB of keys": Greed(
        COMPLETE, lambda: {"prompt": "a", "user": dict.fromkeys(_words(10**6), "")}, 2, seconds=8
    ),
    "16 MB of biases": Greed(
        COMPLETE,
        lambda: {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(10**6)), 1)},
        2,
        seconds=8,
    ),
    "brackets": Greed(COMPLETE, lambda: {"prompt": "a", "user": [[0]] * 490_000}, 2),
    "16 MB of messages": Greed(
        CHAT, lambda: {"messages": [{"role": "user", "content": "a" * 900}] * 16_000}, 2
    ),
    "many prompts": Greed(
        COMPLETE, lambda: {"prompt": ["a b c"] * 2048, "n": 2, "stream": True, "max_tokens": 1}, 2
    ),
    "tokenize": Greed("/tokenize", lambda: {"prompt": "word " * 400_000}, 2),
    "detokenize": Greed("/detokenize", lambda: {"tokens": [300] * 4_000_000}, 2, seconds=8),
    "many texts": Greed(EMBED, lambda: {"input": _words(2048)}, 2),
    "many long texts": Greed(
        EMBED, lambda: {"input": [f"{word} " * 800 for word in _words(2048)]}, 2, seconds=12
    ),
    "large images": Greed(CHAT, lambda: chat_of_images(3, 8192), 8, seconds=10, shows_images=True),
    "half-sent bodies": Greed(COMPLETE, lambda: {"prompt": "a" * 1000}, 2400, None, 0.5),
    "half-sent megabytes": Greed(COMPLETE, lambda: {"prompt": "a" * 10**6}, 600, None, 0.1),
    "silent connections": Greed(COMPLETE, dict, 9000, None, 0),
}


@contextmanager
def greedy_client(server: Server, greed: Greed) -> Iterator[None]:
    """Runs in the background until the block ends."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    address = server.http.base_url.host, server.http.base_url.port
    request, done = greed.request(), threading.Event()

    def ask(connections: ExitStack) -> socket.socket:
        connection = connections.enter_context(socket.create_connection(address))
        with suppress(ConnectionError):  # it may be refused before it is all sent
            connection.sendall(request)
        connection.settimeout(0.1)
        return connection

    def hold() -> None:
        with ExitStack() as connections:
            for _ in range(greed.connections):
                ask(connections)
            done.wait()

    def repeat() -> None:
        while not done.is_set():
            with ExitStack() as connections, suppress(ConnectionError):
                connection, data = ask(connections), b"unread"
                done.wait(greed.stall)
                while data and not done.is_set():
                    with suppress(TimeoutError):
                        data = connection.recv(1 << 20)
                        assert not data.startswith(b"HTTP/1.1 500"), data

    roles = [hold] if greed.stall is None else [repeat] * greed.connections
    with ThreadPoolExecutor(len(roles)) as pool:
        running = [pool.submit(role) for role in roles]
        try:
            yield
        finally:
            done.set()
        for role in running:
            role.result()
