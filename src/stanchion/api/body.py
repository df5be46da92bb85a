"""Parses request bodies, in bounded time, into schemas. Every refusal names its field."""

import json
import re
from typing import Any, TypeVar

import msgspec

from stanchion.types import limits
from stanchion.types.errors import InvalidRequestError

T = TypeVar("T")

LENIENT_BYTES = 1 << 20
ERROR_PATH = re.compile(r"(.*?)(?: - at `(?:key` in `)?\$\.?(.*)`)?", re.DOTALL)
MISSING_FIELD = re.compile(r"missing required field `(.*)`")


def parse_json(body: bytes, noun: str = "body") -> dict[str, Any]:
    if body.count(b"[") + body.count(b"{") > limits.MAX_CONTAINERS:
        raise InvalidRequestError(f"the {noun} has more than {limits.MAX_CONTAINERS} brackets")
    try:
        value = _decode(body, noun)
    except RecursionError:
        raise _too_deep(None) from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"the {noun} must be a JSON object")
    for name, field in value.items():
        _check_nesting(name, field)
    return value


def _decode(body: bytes, noun: str) -> object:
    try:
        return msgspec.json.decode(body)
    except (msgspec.MsgspecError, ValueError) as error:
        problem = f"the {noun} is not valid JSON: {error}"
    # Python's own clients send NaN and lone surrogates. The slower parser reads them, so that
    # the refusal can name their field.
    try:
        if len(body) <= LENIENT_BYTES:
            return json.loads(body.decode("utf-8-sig"))
    except ValueError:
        pass
    raise InvalidRequestError(problem)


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
    problem = f"{name or 'the body'} is nested more than {limits.MAX_NESTING} levels deep"
    return InvalidRequestError(problem, name)


def _is_whole(value: float) -> bool:
    return value.is_integer() and abs(value) < 2**53


def convert(fields: dict[str, Any], schema: type[T]) -> T:
    """Unknown fields are ignored, null equals absent, and 4.0 is an integer."""
    given = {
        name: int(value) if isinstance(value, float) and _is_whole(value) else value
        for name, value in fields.items()
        if value is not None and name.isascii()
    }
    try:
        return msgspec.convert(given, schema)
    except msgspec.ValidationError as error:
        match = ERROR_PATH.fullmatch(str(error))
        assert match is not None
        problem, path = match.groups()
        missing = MISSING_FIELD.search(problem)
        name = path or (missing[1] if missing else "")
        raise InvalidRequestError(f"{name}: {problem}", re.split(r"[.\[]", name)[0]) from None
    except UnicodeError:
        raise InvalidRequestError("the body holds a lone surrogate, which is not text") from None
