"""Checks of values that users supply. Each failure names its field."""

import math
import reprlib
from numbers import Integral, Real

from stanchion.types.errors import InvalidRequestError

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def refuse(name: str, wanted: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {wanted}, got {reprlib.repr(value)}", name)


def item_name(name: str, index: int, count: int) -> str:
    """A lone item may have been given without a list."""
    return f"{name}[{index}]" if count > 1 else name


def not_text(name: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} holds a lone surrogate, which is not text", name)


def integer(name: str, value: object, low: int = INT64_MIN, high: int = INT64_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise refuse(name, "an integer", value)
    if int(value) < low:
        raise refuse(name, f"at least {low}", value)
    if int(value) > high:
        raise refuse(name, f"at most {high}", value)
    return int(value)


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not _is_finite(value):
        raise refuse(name, "a finite number", value)
    if not low <= float(value) <= high:
        raise refuse(name, f"between {low:g} and {high:g}", value)
    return float(value)


def _is_finite(value: Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:  # an integer too large for a float
        return False


def positive(name: str, value: object, high: float = math.inf) -> float:
    if number(name, value) <= 0:
        raise refuse(name, "greater than 0", value)
    return number(name, value, 0, high)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise refuse(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise not_text(name) from None
    return value


def items(name: str, value: object, most: int = INT64_MAX) -> list[object]:
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise refuse(name, "a list", value)
    if len(value) > most:
        raise InvalidRequestError(f"{name} has {len(value)} items; the limit is {most}", name)
    return list(value)


def token_ids(name: str, value: object, vocab_size: int = 2**31) -> list[int]:
    ids = [id_ if type(id_) is int else integer(name, id_) for id_ in items(name, value)]
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise refuse(name, f"token ids in the vocabulary, from 0 to {vocab_size - 1}", extreme)
    return ids
