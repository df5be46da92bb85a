"""Parses request bodies, in bounded time, into schemas. Every refusal names its field."""

import functools
import json
import json.scanner
from typing import Any, TypeVar, cast

import msgspec

from stanchion.types import checks, limits
from stanchion.types.errors import InvalidRequestError

T = TypeVar("T", bound=msgspec.Struct)

QUICK_VALUES = 100_000


def parse_json(body: bytes, noun: str = "body") -> dict[str, Any]:
    if body.count(b"[") + body.count(b"{") > limits.MAX_CONTAINERS:
        raise InvalidRequestError(f"the {noun} has more than {limits.MAX_CONTAINERS} brackets")
    try:
        # Unlike msgspec, it reads the NaN and lone surrogates that Python's own clients send, so
        # that a refusal can name their field.
        value = _decoder(body.count(b",")).decode(body.decode("utf-8-sig"))
    except ValueError as error:
        raise InvalidRequestError(f"the {noun} is not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep(None) from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"the {noun} must be a JSON object")
    for name, field in value.items():
        _check_nesting(name, field)
    return value


def _decoder(values: int) -> json.JSONDecoder:
    """In C the parser keeps the GIL, and so stops the event loop, for up to a second."""
    if values <= QUICK_VALUES:
        return json.JSONDecoder()
    decoder: Any = json.JSONDecoder(object_pairs_hook=lambda pairs: dict(pair for pair in pairs))
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return cast(json.JSONDecoder, decoder)


def parsed_bytes(body: bytes) -> int:
    """Roughly the most that a body takes once parsed: its text, and an object for each value."""
    values = body.count(b",") + 3 * (body.count(b"[") + body.count(b"{"))
    return 4 * len(body) + min(80 * values, 12 * len(body))


def _check_nesting(name: str, value: object) -> None:
    level = [value]
    for _ in range(limits.MAX_NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return
    raise _too_deep(name)


def _too_deep(name: str | None) -> InvalidRequestError:
    subject = f"the field {name[:200]!a}" if name else "the body"
    problem = f"{subject} is nested more than {limits.MAX_NESTING} levels deep"
    return InvalidRequestError(problem, name)


def _is_whole(value: float) -> bool:
    return value.is_integer() and abs(value) < 2**53


def convert(fields: dict[str, Any], schema: type[T]) -> T:
    """Unknown fields are ignored, null equals absent, and 4.0 is an integer."""
    given = {}
    for field in _fields_of(schema):
        name, value = field.name, fields.get(field.name)
        if value is not None:
            given[name] = _convert_field(name, value, field.type)
        elif field.required:
            raise InvalidRequestError(f"{name} is required", name)
    return schema(**given)


_fields_of = functools.cache(msgspec.structs.fields)


def _convert_field(name: str, value: object, kind: Any) -> Any:
    if isinstance(value, float) and _is_whole(value):
        value = int(value)
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"{name}: {error}", name) from None
    except UnicodeError:
        raise checks.not_text(name) from None
