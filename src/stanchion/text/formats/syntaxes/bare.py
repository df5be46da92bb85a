"""Gives a value that a model wrote as bare text the type that its tool's schema asks for."""

import ast
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from stanchion.text.formats.syntaxes.json_text import to_json
from stanchion.text.grammar.schema import TYPES, Schema, has_type, resolve

# This runs on the event loop, on a schema that nothing has checked, so it looks only so far.
MAX_NODES = 32
MAX_LISTED = 256
MAX_PYTHON_CHARS = 1 << 14

BRANCHES = ("anyOf", "oneOf", "allOf")
TYPING_KEYWORDS = ("type", "enum", "const", "$ref", *BRANCHES)


class ValueTypes:
    """What the parameter `key` may be. Where the schema does not say, it may be anything."""

    def __init__(self, schema: Schema, key: str) -> None:
        wholes = _reachable([schema], schema)
        listed = [whole.get("properties") for whole in wholes]
        own = [known[key] for known in listed if isinstance(known, Mapping) and key in known]
        nodes = _reachable(own or [whole.get("additionalProperties") for whole in wholes], schema)
        self._listed = [value for node in nodes for value in _listed(node, "enum")]
        self._listed += [node["const"] for node in nodes if "const" in node]
        stated = [kind for node in nodes for kind in _listed(node, "type") or [node.get("type")]]
        classes = {type(value): value for value in self._listed}.values()
        self._types = {kind for kind in (*TYPES, "integer") if kind in stated}
        self._types |= {kind for kind in TYPES for value in classes if has_type(value, kind)}
        if not self._types or any(node.keys().isdisjoint(TYPING_KEYWORDS) for node in nodes):
            self._types = set(TYPES)

    @property
    def is_always_text(self) -> bool:
        return self._types == {"string"}

    def to_json(self, text: str) -> str:
        """It is a string unless it reads as another type that is allowed."""
        for value in () if text in self._listed else _readings(text.strip()):
            if type(value) is not str and any(has_type(value, kind) for kind in self._types):
                with suppress(TypeError, ValueError, RecursionError):
                    written = json.dumps(value, ensure_ascii=False, allow_nan=False)
                    return written.encode().decode()  # Python's strings may hold half a character
        return to_json(text)


def _listed(node: Schema, keyword: str) -> list[Any]:
    values = node.get(keyword)
    return values[:MAX_LISTED] if isinstance(values, list) else []


def _reachable(pending: list[Any], root: Schema) -> list[Schema]:
    found: list[Schema] = []
    while pending and len(found) < MAX_NODES:
        if isinstance(node := pending.pop(), Mapping):
            found.append(node)
            pending += [branch for key in BRANCHES for branch in _listed(node, key)[:MAX_NODES]]
            pending.append(resolve(node.get("$ref"), root))
    return found


def _readings(text: str) -> Iterator[object]:
    """As JSON, or as Python, which templates teach by printing a value with Jinja's `string`."""
    try:
        yield (value := msgspec.json.decode(text))
        if isinstance(value, float) and value.is_integer():
            yield int(value)
    except (msgspec.MsgspecError, RecursionError):
        if text in ("True", "False", "None") or (text[:1] in "[{" and len(text) < MAX_PYTHON_CHARS):
            with suppress(SyntaxError, TypeError, ValueError, MemoryError, RecursionError):
                yield ast.literal_eval(text)
