"""Readers of a flag's value. Each raises ValueError with what it wanted."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
SWITCHES = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(
    ("false", "0", "no", "off"), False
)


def integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError("an integer") from None


def number(text: str) -> float:
    """Not negative, but perhaps infinite."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise ValueError("a number, 0 or more")
    return value


def size(text: str) -> int:
    """The suffixes k, m and g are powers of 1000, and K, M and G of 1024."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kmgKMG]?)", text)
    if not match or ("." in match[1] and not match[2]):
        raise ValueError("a count, such as 512, 32k or 1.5G")
    return round(float(match[1]) * SUFFIXES[match[2]])


def count(text: str) -> int:
    if not (value := size(text)):
        raise ValueError("at least 1")
    return value


def length(text: str) -> int | None:
    return None if text in ("auto", "-1") else size(text)


def switch(text: str) -> bool:
    if text.lower() not in SWITCHES:
        raise ValueError("true or false")
    return SWITCHES[text.lower()]


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json_or_text(text), dict):
        raise ValueError("a JSON object")
    return value


def strings(text: str) -> tuple[str, ...]:
    """A JSON list, or one bare item."""
    value = json_or_text(text) if text.lstrip().startswith("[") else [text]
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError("a JSON list of strings")
    return tuple(value)


def url_path(text: str) -> str:
    """With a slash before it and none after."""
    path = f"/{text.strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/[\w~@:+=-][\w.~@:+=-]*)*", path, re.ASCII):
        raise ValueError("a path, such as /llm")
    return path


def media_limits(text: str) -> dict[str, Any]:
    """Also in the older form image=4,video=0."""
    pairs = [item.split("=") for item in text.split(",")]
    if all(len(pair) == 2 for pair in pairs):
        return {kind.strip(): integer(limit) for kind, limit in pairs}
    return json_object(text)


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text

    return read
