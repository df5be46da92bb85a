"""Errors in Anthropic's shape."""

from stanchion.api.encoding import Json
from stanchion.api.errors import error_body
from stanchion.types.errors import ContextLengthError, RequestError

KINDS = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


def anthropic_error_body(error: RequestError) -> Json:
    details = error_body(error)["error"] | {"type": KINDS.get(error.status, "api_error")}
    if isinstance(error, ContextLengthError):
        # Anthropic has no code for an overflow, so its clients look for these words.
        details["message"] = f"prompt is too long: {details['message']}"
    return {"type": "error", "error": details}
