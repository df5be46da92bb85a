"""The kinds of tool in Responses, each of which the model sees as a plain function."""

import functools
import logging
from contextlib import suppress
from typing import NamedTuple

import msgspec

from stanchion.api.blocks import function_tool, objects
from stanchion.api.encoding import Json
from stanchion.types import checks

log = logging.getLogger(__name__)

MAX_NAMESPACE_CHARS = 128  # it is repeated in the name of each of its tools
CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input"}},
    "required": ["input"],
    "additionalProperties": False,
}


class Origin(NamedTuple):
    """A function as its client knows it."""

    kind: str  # function, custom or tool_search
    name: str
    namespace: str | None = None


def function_name(field: str, named: Json) -> str:
    """Of the tool that a past call or a tool choice names."""
    if named.get("type") in ("tool_search", "tool_search_call"):
        return "tool_search"
    name, namespace = named.get("name"), named.get("namespace") or ""
    if not isinstance(name, str) or not isinstance(namespace, str):
        raise checks.refuse(field, "given the name of one of the client's own tools", named)
    return _qualified(namespace, name)


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    """Arguments that are cut short, or are not one string, are passed on as they are."""
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        (text,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
        return text
    return arguments


class Toolbox:
    def __init__(self, tools: list[Json]) -> None:
        self.functions: list[Json] = []
        self.origins: dict[str, Origin] = {}  # by function
        self.built_in: set[str] = set()  # the types of tools that only OpenAI can run or describe
        self._takes_repeats = False
        self.add(tools)
        self._takes_repeats = True  # two searches may find the same tool

    def add(self, tools: list[Json]) -> None:
        for tool in tools:
            if tool.get("type") == "namespace":
                self._add_namespace(tool)
            elif tool.get("type") == "tool_search" and tool.get("execution") == "client":
                self._add(tool | {"name": "tool_search"})
            elif tool.get("type") in ("function", "custom", None) or "name" in tool:
                self._add(tool)
            else:
                self.built_in.add(checks.text("tools", tool["type"]))

    def _add_namespace(self, group: Json) -> None:
        name, about = checks.text("tools", group.get("name")), group.get("description")
        if not 0 < len(name) <= MAX_NAMESPACE_CHARS:
            wanted = f"in namespaces with names of 1 to {MAX_NAMESPACE_CHARS} characters"
            raise checks.refuse("tools", wanted, name)
        for tool in objects("tools", group.get("tools")):
            self._add(tool, name, f"({name}: {about})" if about else None)
            about = None  # the model needs it only once

    def _add(self, tool: Json, namespace: str | None = None, preface: str | None = None) -> None:
        kind, schema = tool.get("type"), tool.get("parameters")
        if kind not in ("function", "custom", "tool_search"):
            raise checks.refuse("tools", "of type function, custom or namespace", kind)
        origin = Origin(kind, checks.text("tools", tool.get("name")), namespace)
        name, texts = _qualified(namespace, origin.name), [preface, tool.get("description")]
        if name in self.origins:
            if not self._takes_repeats or self.origins[name] != origin:
                raise checks.refuse("tools", "named, each with a name of its own", name)
            return
        if kind == "custom":
            schema, texts = CUSTOM_SCHEMA, [*texts, _format_note(tool.get("format"))]
        given = [checks.text("tools", text) for text in texts if text is not None]
        description = "\n\n".join(given) if given else None
        self.origins[name] = origin
        self.functions.append(function_tool(name, description, schema, tool.get("strict")))

    def choice(self, choice: str | Json) -> str | Json:
        """A tool choice, in a chat's form."""
        if self.built_in:
            types = ", ".join(sorted(self.built_in))
            if choice == "required":
                raise checks.refuse("tools", "the client's own when a call is required", types)
            _log_left_out(f"{types!a:.200}")
        if isinstance(choice, str):
            return choice
        if choice.get("type") != "allowed_tools":
            return _named(choice)
        listed = objects("tool_choice", choice.get("tools"))
        groups = {tool.get("name") for tool in listed if _is_namespace(tool)}
        allowed = [
            *(_named(tool) for tool in listed if self._is_single(tool)),
            *(_named({"name": name}) for name, o in self.origins.items() if o.namespace in groups),
        ]
        details = {"mode": choice.get("mode"), "tools": allowed}
        return {"type": "allowed_tools", "allowed_tools": details}

    def _is_single(self, tool: Json) -> bool:
        return not _is_namespace(tool) and str(tool.get("type")) not in self.built_in


def _is_namespace(tool: Json) -> bool:
    return tool.get("type") == "namespace" and isinstance(tool.get("name"), str)


def _named(tool: Json) -> Json:
    return {"function": {"name": function_name("tool_choice", tool)}}


def _format_note(format_: object) -> str | None:
    if not isinstance(format_, dict) or format_.get("type") != "grammar":
        return None
    syntax, definition = format_.get("syntax"), format_.get("definition")
    return f"The input must fit this {syntax} grammar:\n{definition}"


@functools.lru_cache(maxsize=64)
def _log_left_out(types: str) -> None:
    """Once, and not for every turn of an agent."""
    log.warning("OpenAI's built-in tools are left out of requests: %s", types)
