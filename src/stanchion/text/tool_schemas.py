"""Respells tools for chat templates that would refuse them, or hide part of them.

Only the prompt changes. A grammar enforces the schema as the client wrote it.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from stanchion.text.grammar.lark import TooLargeError
from stanchion.text.grammar.schema import Schema, resolve, with_children

ToolSpec = Mapping[str, Any]

NO_PARAMETERS = {"type": "object", "properties": {}}
NULL = {"type": "null"}
GROWTH, DEEPEST = 4, 8  # of a schema whose references are written out: in size, and in levels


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


def plain_tool(tool: ToolSpec) -> ToolSpec:
    """For templates that walk a schema, and know neither pydantic's `$ref` nor its `anyOf`.

    Types that refer to each other multiply, so references are followed only as deep as fits.
    """
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("parameters"), Mapping):
        return tool
    root = plain = function["parameters"]
    own = {key: value for key, value in root.items() if key not in ("$defs", "definitions")}
    room = GROWTH * len(str(root))
    with suppress(TooLargeError, RecursionError):
        for depth in range(DEEPEST + 1):
            plain = _Inliner(root, depth, room).plain(("#",), own)
            if "$ref" not in str(plain):
                break
    return {**tool, "function": {**function, "parameters": plain}}


@dataclass(slots=True)
class _Inliner:
    root: Schema
    depth: int  # in references
    room: int  # for what they point to, in characters

    def plain(self, within: tuple[str, ...], node: Schema) -> Schema:
        """`within` has the references that led here, which a recursive type meets again."""
        target = resolve(reference := node.get("$ref"), self.root)
        rest = {key: node[key] for key in node if key not in ("$ref", "anyOf", "allOf")}
        if isinstance(target, Mapping) and reference not in within and len(within) <= self.depth:
            self.room -= len(str(target))
            if self.room < 0:
                raise TooLargeError
            return self.plain((*within, str(reference)), {**target, **rest})
        if isinstance(branches := node.get("anyOf", node.get("allOf")), list):
            others = [branch for branch in branches if branch != NULL]
            if len(others) == 1 and isinstance(others[0], Mapping):
                nullable = {"nullable": True} if NULL in branches else {}
                return self.plain(within, {**others[0], **rest, **nullable})
        plain = with_children(node, partial(self.plain, within))
        if plain.get("type") == "object":  # or Gemma 4's takes its keywords for properties
            plain.setdefault("properties", {})
        # gpt-oss's joins a choice's default to other text.
        if plain.keys() & {"enum", "oneOf"} and not isinstance(plain.get("default", ""), str):
            plain["default"] = json.dumps(plain["default"], default=str)
        return plain
