"""Respells tools for chat templates that would refuse them, or hide part of them.

Only the prompt changes. A grammar enforces the schema as the client wrote it.
"""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from stanchion.text.grammar.schema import Schema, resolve, with_children

ToolSpec = Mapping[str, Any]

NO_PARAMETERS = {"type": "object", "properties": {}}
NULL = {"type": "null"}
INLINED_CHARS = 1 << 18  # for one request, since a few references can expand without end


def with_single_types(node: Any) -> Any:
    if not isinstance(node, Mapping):
        return node
    copy = {key: with_single_types(value) for key, value in node.items()}
    if isinstance(copy.get("type"), list) and "anyOf" not in copy:
        copy["anyOf"] = [{"type": kind} for kind in copy.pop("type")]
    return copy


def whole_tool(tool: ToolSpec) -> ToolSpec:
    if not isinstance(tool, Mapping) or not isinstance(function := tool.get("function"), Mapping):
        return tool
    parameters = function.get("parameters") or {}
    if isinstance(parameters, Mapping):
        parameters = {**parameters, **{k: parameters.get(k, v) for k, v in NO_PARAMETERS.items()}}
    whole = {"description": function.get("description") or "", "parameters": parameters}
    return {**tool, "function": {**function, **whole}}


class PlainSchemas:
    """For templates that walk a schema, and know neither pydantic's `$ref` nor its `anyOf`."""

    def __init__(self) -> None:
        self._room = INLINED_CHARS

    def tool(self, tool: ToolSpec) -> ToolSpec:
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("parameters"), Mapping):
            return tool
        root = function["parameters"]
        own = {key: value for key, value in root.items() if key not in ("$defs", "definitions")}
        return {**tool, "function": {**function, "parameters": self._plain(root, ("#",), own)}}

    def _plain(self, root: Schema, within: tuple[str, ...], node: Schema) -> Schema:
        """`within` has the references that led here, which a recursive type meets again."""
        rest = dict(node)
        target = resolve(reference := rest.pop("$ref", None), root)
        if isinstance(target, Mapping) and reference not in within and self._room > 0:
            self._room -= len(str(target))
            return self._plain(root, (*within, reference), {**target, **rest})
        if isinstance(pair := node.get("anyOf"), list) and len(pair) == 2 and NULL in pair:
            other, rest = pair[pair[0] == NULL], {k: v for k, v in node.items() if k != "anyOf"}
            if isinstance(other, Mapping):
                return self._plain(root, within, {**other, **rest, "nullable": True})
        plain = with_children(node, partial(self._plain, root, within))
        # gpt-oss's joins a choice's default to other text.
        if plain.keys() & {"enum", "oneOf"} and not isinstance(plain.get("default", ""), str):
            plain["default"] = json.dumps(plain["default"], default=str)
        return plain
