"""What completions and chat completions have in common."""

import time
from abc import abstractmethod
from array import array
from collections.abc import Iterable, Iterator
from typing import ClassVar

from stanchion.api.encoding import Json, event
from stanchion.api.errors import error_body
from stanchion.api.openai.spelling import decode_in_slices
from stanchion.api.responder import Responder, reply_id
from stanchion.api.schemas import GenerationBody, StreamOptions
from stanchion.api.served import ServedModel
from stanchion.engine.admission import Job
from stanchion.engine.reply import Delta
from stanchion.text.tokenizer import Tokenizer
from stanchion.types import limits
from stanchion.types.errors import InvalidRequestError, RequestError


def check_echo(chars: int, n: int) -> None:
    """The context does not bound it: text may be truncated, or give no tokens."""
    if chars * n > limits.MAX_ECHO_CHARS:
        problem = f"echo times n would repeat more than {limits.MAX_ECHO_CHARS} characters"
        raise InvalidRequestError(problem, "echo")


def prompt_text(job: Job, tokenizer: Tokenizer) -> Iterable[str]:
    return [job.text] if job.text else decode_in_slices(tokenizer, job.prompt)


def token_ids(delta: Delta) -> "array[int]":
    return array("i", (drawn.token for drawn in delta.tokens))


class OpenAIResponder(Responder):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, model: ServedModel, body: GenerationBody, jobs: list[Job], request_id: str | None
    ) -> None:
        self.id = reply_id(self.id_prefix, request_id or body.request_id)
        self.stream = body.stream
        self._options = body.stream_options or StreamOptions()
        self._envelope = {
            "id": self.id,
            "created": int(time.time()),
            "model": model.name(body.model),
            "system_fingerprint": model.fingerprint_of(jobs),
        }
        self.jobs, self._begun = jobs, set[int]()
        self._prompt_tokens = sum(len(job.prompt) for job in jobs)
        self._cached_tokens = self._completion_tokens = self._reasoning_tokens = 0

    @abstractmethod
    def choice(self, choice: Delta) -> Json: ...

    @abstractmethod
    def chunks(self, delta: Delta, is_first: bool) -> Iterator[Json]:
        """Stream chunks without their envelope."""

    def whole(self, choices: list[Delta]) -> Json:
        for choice in choices:
            self._count(choice)
        written = map(self.choice, choices)
        return self._envelope | {"object": self.whole_object, "choices": written} | self._usage()

    def events(self, delta: Delta) -> Iterator[bytes]:
        is_first = delta.index not in self._begun
        self._count(delta)
        is_continuous = self._options.include_usage and self._options.continuous_usage_stats
        usage = self._usage() if is_continuous else {}
        for chunk in self.chunks(delta, is_first):
            yield from event({**self._envelope, "object": self.chunk_object, **chunk, **usage})

    def last_events(self, error: RequestError | None) -> Iterator[bytes]:
        if error is not None:
            yield from event(error_body(error))
        elif self._options.include_usage:
            yield from event(
                self._envelope | {"object": self.chunk_object, "choices": []} | self._usage()
            )
        yield b"data: [DONE]\n\n"

    def _count(self, delta: Delta) -> None:
        if delta.index not in self._begun and delta.index % delta.job.params.n == 0:
            self._cached_tokens += delta.cached_tokens  # a prompt counts once
        self._begun.add(delta.index)
        self._completion_tokens += len(delta.tokens)
        self._reasoning_tokens += delta.reasoning_tokens

    def _usage(self) -> Json:
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
        return {"usage": usage}
