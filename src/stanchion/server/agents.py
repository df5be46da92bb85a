"""Reads a chat's tools and thinking into the layout of its reply."""

from collections.abc import Mapping
from typing import Any

from stanchion.server.frontend import Frontend
from stanchion.server.schemas import ChatBody
from stanchion.text.layout import Layout
from stanchion.text.reasoning import starts_in_thought
from stanchion.text.tools import FORMATS, Calls
from stanchion.types import checks, limits
from stanchion.types.errors import InvalidRequestError

Function = Mapping[str, Any]

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def layout_of(frontend: Frontend, body: ChatBody, prompt: str) -> Layout:
    can_think = frontend.config.reasoning_parser is not None
    budget = body.thinking_token_budget
    if budget is not None:
        checks.integer("thinking_token_budget", budget, 0)
        if not can_think:
            problem = "thinking_token_budget needs a server started with --reasoning-parser"
            raise InvalidRequestError(problem, "thinking_token_budget")
    is_wanted = frontend.template_variables(body).get("enable_thinking") is not False
    thinks = can_think and starts_in_thought(prompt, body.continue_final_message, is_wanted)
    return Layout(thinks, budget if thinks else None, _calls(frontend, body))


def _calls(frontend: Frontend, body: ChatBody) -> Calls | None:
    functions, choice = _functions(body.tools), body.tool_choice
    if choice == "none" or (choice is None and not functions):
        return None
    if not functions:
        raise InvalidRequestError("tool_choice needs tools", "tool_choice")
    if choice in (None, "auto"):
        return _optional_calls(frontend, body, functions)
    if isinstance(choice, dict):
        functions = _named(choice, functions)
    elif choice != "required":
        raise checks.refuse("tool_choice", "none, auto, required or a function", choice)
    if body.shape_field not in (None, "response_format"):
        problem = f"{body.shape_field} cannot shape a reply that must be a tool call"
        raise InvalidRequestError(problem, body.shape_field)
    # Any model can be made to write a call, and the bare form takes the fewest tokens.
    return Calls(
        frontend.tool_format or FORMATS["llama3_json"],
        {name: _schema(function) for name, function in functions.items()},
        is_required=True,
        is_parallel=body.parallel_tool_calls and choice == "required",
    )


def _optional_calls(frontend: Frontend, body: ChatBody, functions: dict[str, Function]) -> Calls:
    if frontend.tool_format is None:
        raise InvalidRequestError(
            "tool_choice auto needs --tool-call-parser, since the model's chat template shows no "
            "known format; required and named tools work without it",
            "tool_choice",
        )
    # A response format binds only the content. The other fields bind the whole text.
    is_enforced = body.shape_field == "response_format" or (
        body.shape_field is None and any(function.get("strict") for function in functions.values())
    )
    schemas = {
        name: _schema(function) if function.get("strict") else {"type": "object"}
        for name, function in functions.items()
        if is_enforced
    }
    return Calls(frontend.tool_format, schemas, is_parallel=body.parallel_tool_calls)


def _functions(tools: list[dict[str, Any]] | None) -> dict[str, Function]:
    if tools == []:
        raise InvalidRequestError("tools must hold at least one tool, or be left out", "tools")
    functions: dict[str, Function] = {}
    for tool in tools or ():
        function = tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, dict):
            raise checks.refuse("tools", "a list of function tools", tool)
        name = checks.text("tools", function.get("name"))
        if not 0 < len(name) <= limits.MAX_PHRASE_CHARS or name in functions:
            raise checks.refuse("tools", "named, each with a short name of its own", name)
        if not isinstance(function.get("parameters") or {}, dict):
            raise checks.refuse("tools", "given parameters as a JSON schema", function)
        functions[name] = function
    return functions


def _named(choice: dict[str, Any], functions: dict[str, Function]) -> dict[str, Function]:
    function = choice.get("function")
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or name not in functions:
        raise checks.refuse("tool_choice", "one of the functions in tools", name or choice)
    return {name: functions[name]}


def _schema(function: Function) -> Mapping[str, Any]:
    schema = {"type": "object", **(function.get("parameters") or NO_ARGUMENTS)}
    if schema["type"] != "object":
        raise checks.refuse("tools", "given parameters of type object", schema["type"])
    return schema
