"""Errors in OpenAI's shape, and in Anthropic's."""

from typing import Any

from stanchion.types.errors import RequestError, RequestFaultError, UnavailableError

ANTHROPIC_KINDS = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


def error_body(error: RequestError) -> dict[str, Any]:
    # A message may quote the request, and so hold a lone surrogate.
    message, param = (
        text.encode(errors="backslashreplace").decode() for text in (str(error), error.param or "")
    )
    details = {"message": message, "type": error.kind, "param": param or None, "code": error.status}
    return {"error": details}


def anthropic_error_body(error: RequestError) -> dict[str, Any]:
    kind = ANTHROPIC_KINDS.get(error.status, "api_error")
    return {"type": "error", "error": error_body(error)["error"] | {"type": kind}}


def error_headers(error: RequestError) -> dict[str, str]:
    if isinstance(error, UnavailableError):
        return {"retry-after": "1"}
    # Without this, OpenAI's clients would carry the request to two more replicas.
    return {"x-should-retry": "false"} if isinstance(error, RequestFaultError) else {}
