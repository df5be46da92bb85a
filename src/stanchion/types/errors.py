"""Operating errors. Anything else that is raised is a bug."""

from typing import ClassVar


class StartupError(RuntimeError):
    """The engine cannot start. The message is one line that names the cause."""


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


class UnauthorizedError(RequestError):
    status = 401
    kind = "AuthenticationError"


class NotFoundError(RequestError):
    status = 404
    kind = "NotFoundError"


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
