"""A request that is ready to run, and how to word its reply. It knows nothing of HTTP."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec

from stanchion.engine.admission import Job
from stanchion.engine.generation import Delta
from stanchion.server.errors import error_body
from stanchion.server.frontend import Frontend
from stanchion.server.schemas import GenerationBody, StreamOptions
from stanchion.types import checks, limits
from stanchion.types.errors import InvalidRequestError, RequestError

Json = dict[str, Any]

# JSON allows these raw, but some clients split lines at them.
LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\u2028\u2029\u0085"]


def event(data: Json) -> bytes:
    """One server-sent event."""
    encoded = msgspec.json.encode(data)
    if not encoded.isascii():
        for raw, escaped in LINE_BREAKS:
            encoded = encoded.replace(raw, escaped)
    return b"data: %b\n\n" % encoded


def reply_id(prefix: str, request_id: str | None) -> str:
    return prefix + checks.text("request_id", request_id or uuid.uuid4().hex)[:256]


def check_echo(chars: int, n: int) -> None:
    """The context does not bound it: text may be truncated, or give no tokens."""
    if chars * n > limits.MAX_ECHO_CHARS:
        problem = f"echo times n would repeat more than {limits.MAX_ECHO_CHARS} characters"
        raise InvalidRequestError(problem, "echo")


class Exchange(ABC):
    """Built off the event loop. A subclass's constructor admits the request and sets `jobs`."""

    id: str
    jobs: list[Job]
    stream: bool

    @abstractmethod
    def whole(self, choices: list[Delta]) -> Json: ...

    @abstractmethod
    def events(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def last_events(self, error: RequestError | None) -> bytes: ...


class OpenAIExchange(Exchange):
    """What completions and chat completions have in common."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, frontend: Frontend, body: GenerationBody, request_id: str | None) -> None:
        self.id = reply_id(self.id_prefix, request_id or body.request_id)
        self.stream = body.stream
        self._options = body.stream_options or StreamOptions()
        self._envelope = {
            "id": self.id,
            "created": int(time.time()),
            "model": frontend.model_name(body.model),
            "system_fingerprint": frontend.fingerprint,
        }
        self._reasoning_tokens = 0
        self._generated: dict[int, int] = {}  # by choice, once it has had a delta
        self._cached: dict[int, int] = {}  # by prompt

    @abstractmethod
    def choice(self, choice: Delta) -> Json: ...

    @abstractmethod
    def chunks(self, delta: Delta, is_first: bool) -> Iterator[Json]:
        """Stream chunks without their envelope."""

    def whole(self, choices: list[Delta]) -> Json:
        for choice in choices:
            self._count(choice)
        worded = [self.choice(choice) for choice in choices]
        return self._envelope | {"object": self.whole_object, "choices": worded} | self._usage()

    def events(self, delta: Delta) -> bytes:
        is_first = delta.index not in self._generated
        self._count(delta)
        is_continuous = self._options.include_usage and self._options.continuous_usage_stats
        usage = self._usage() if is_continuous else {}
        return b"".join(self._event(chunk | usage) for chunk in self.chunks(delta, is_first))

    def last_events(self, error: RequestError | None) -> bytes:
        last = b""
        if error is not None:
            last = event(error_body(error))
        elif self._options.include_usage:
            last = self._event({"choices": []} | self._usage())
        return last + b"data: [DONE]\n\n"

    def _event(self, chunk: Json) -> bytes:
        return event({**self._envelope, "object": self.chunk_object, **chunk})

    def _count(self, delta: Delta) -> None:
        self._generated[delta.index] = self._generated.get(delta.index, 0) + len(delta.tokens)
        self._reasoning_tokens += delta.reasoning_tokens
        prompt, choice = divmod(delta.index, delta.job.params.n)
        if choice == 0:
            self._cached[prompt] = delta.cached_tokens

    def _usage(self) -> Json:
        prompt = sum(len(job.prompt) for job in self.jobs)
        generated = sum(self._generated.values())
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
        return {"usage": usage}
