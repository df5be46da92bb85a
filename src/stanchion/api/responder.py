"""A request that is ready to run, and how its API words the reply."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator

from stanchion.api.encoding import Json
from stanchion.engine.admission import Job
from stanchion.engine.reply import Delta
from stanchion.types import checks
from stanchion.types.errors import RequestError


def reply_id(prefix: str, request_id: str | None) -> str:
    return prefix + checks.text("request_id", request_id or uuid.uuid4().hex)[:256]


class Responder(ABC):
    """Built off the event loop. A subclass's constructor admits the request and sets `jobs`.

    Whatever grows with the context or with `n` should be lazy, as `encoding` describes. The
    methods that give events must be generators, so that their work can be done on a thread.
    """

    id: str
    jobs: list[Job]
    stream: bool
    # A sign of life that needs no state, since it is also sent while the request waits for memory.
    ping: bytes = b": keep-alive\n\n"

    @abstractmethod
    def whole(self, choices: list[Delta]) -> Json: ...

    @abstractmethod
    def events(self, delta: Delta) -> Iterator[bytes]:
        """For a reader that lags, one delta holds many steps."""

    @abstractmethod
    def last_events(self, error: RequestError | None) -> Iterator[bytes]: ...

    def keep_alive(self) -> Iterator[bytes]:
        """Sent between events, when the stream has been silent for a few seconds."""
        yield self.ping


class Result(Responder):
    """The answer of a route that generates nothing."""

    def __init__(self, content: Json) -> None:
        self.id, self.jobs, self.stream, self._content = "", [], False, content

    def whole(self, choices: list[Delta]) -> Json:
        return self._content

    def events(self, delta: Delta) -> Iterator[bytes]:
        yield from ()

    def last_events(self, error: RequestError | None) -> Iterator[bytes]:
        yield from ()
