"""Operating errors. Anything else that is raised is a bug."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar


class CommandError(RuntimeError):
    """A command cannot go on. The message is one line that names the cause."""


class StartupError(CommandError):
    """The settings are wrong, or the engine cannot start."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def noting(problems: list[str], prefix: str = "") -> Iterator[None]:
    """Go on after a refusal, so that one run names all that is wrong."""
    try:
        yield
    except StartupError as error:
        problems.append(f"{prefix}{error}")


def refuse_all(problems: Sequence[str]) -> None:
    if len(problems) > 1:
        numbered = (f"({number}) {problem}" for number, problem in enumerate(problems, 1))
        raise StartupError(f"{len(problems)} problems: {' '.join(numbered)}")
    if problems:
        raise StartupError(problems[0])


class WorkerLostError(RuntimeError):
    """The worker died, froze or failed its canary, and must be replaced."""


class RequestError(Exception):
    """Ends one request and nothing else."""

    status: ClassVar[int]
    kind: ClassVar[str]

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InvalidRequestError(RequestError, ValueError):
    status = 400
    kind = "BadRequestError"


class ContextLengthError(InvalidRequestError):
    """Agents answer it by shortening their conversation, so each API has its own words for it."""


class UnauthorizedError(RequestError):
    status = 401
    kind = "AuthenticationError"


class NotFoundError(RequestError):
    status = 404
    kind = "NotFoundError"


class RequestTimeoutError(RequestError):
    status = 408
    kind = "RequestTimeoutError"


class BodyTooLargeError(RequestError):
    status = 413
    kind = "RequestTooLargeError"


class RequestFaultError(RequestError, RuntimeError):
    """Computing this request fails, and would fail again on any replica."""

    status = 500
    kind = "InternalServerError"


class UnavailableError(RequestError, RuntimeError):
    """The engine is loading, full, draining or gone. The request itself is sound."""

    status = 503
    kind = "ServiceUnavailableError"
