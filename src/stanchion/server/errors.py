"""Errors in OpenAI's shape."""

from typing import Any

from stanchion.types.errors import RequestError, RequestFaultError, UnavailableError


def error_body(error: RequestError) -> dict[str, Any]:
    # A message may quote the request, and so hold a lone surrogate.
    message, param = (
        text.encode(errors="backslashreplace").decode() for text in (str(error), error.param or "")
    )
    details = {"message": message, "type": error.kind, "param": param or None, "code": error.status}
    return {"error": details}


def error_headers(error: RequestError) -> dict[str, str]:
    if isinstance(error, UnavailableError):
        return {"retry-after": "1"}
    # Without this, OpenAI's clients would carry the request to two more replicas.
    return {"x-should-retry": "false"} if isinstance(error, RequestFaultError) else {}
