"""Errors in OpenAI's shape, which is that of every route but Anthropic's."""

import logging
from typing import Any

from stanchion.types.errors import RequestError, RequestFaultError

log = logging.getLogger(__name__)


def error_body(error: RequestError) -> dict[str, Any]:
    # A message may quote the request, and so hold a lone surrogate.
    message, param = (
        text.encode(errors="backslashreplace").decode() for text in (str(error), error.param or "")
    )
    details = {"message": message, "type": error.kind, "param": param or None, "code": error.status}
    return {"error": details}


def contain(error: Exception) -> RequestError:
    """A bug while serving a request ends that request alone."""
    if isinstance(error, RequestError):
        # Their frames hold the parsed body, in a cycle that only a full collection would free.
        error.__traceback__ = error.__context__ = None
        return error
    log.error("A request failed unexpectedly", exc_info=error)
    return RequestFaultError(f"the request failed unexpectedly ({type(error).__name__})")
