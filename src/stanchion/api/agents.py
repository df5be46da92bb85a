"""Admits a chat, whose tools and thinking decide what its reply may hold."""

from collections.abc import Sequence
from typing import Any

from stanchion.api.encoding import Json
from stanchion.api.schemas import ChatBody
from stanchion.api.served import ServedModel
from stanchion.engine.admission import Job
from stanchion.text.formats.plan import Calls, Tool
from stanchion.types import checks, limits
from stanchion.types.errors import InvalidRequestError

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def admit_chat(model: ServedModel, body: ChatBody) -> list[Job]:
    admission = model.engine.admission
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    top = admission.top_logprobs("top_logprobs", body.top_logprobs)
    defaults = dict(model.sampling_defaults)
    if defaults.get("max_tokens", 0) > admission.max_length:
        del defaults["max_tokens"]
    if body.max_completion_tokens is not None:
        body.max_tokens = checks.integer("max_completion_tokens", body.max_completion_tokens, 1)
    if body.thinking_token_budget is not None:
        checks.integer("thinking_token_budget", body.thinking_token_budget, 0)
    params = body.sampling_params(defaults, logprobs=top if body.logprobs else None)
    calls, prompt = _calls(body), model.render(body)
    plan = model.chat_format.plan(prompt, calls, body.thinking_token_budget)
    pictured = model.with_images(prompt, body.add_special_tokens, body.mm_processor_kwargs)
    options = body.options("messages", model.adapter(body.model), plan)
    return admission.admit([pictured or prompt.text], params, options)


def chat_tokens(model: ServedModel, body: ChatBody) -> Sequence[Any]:
    """Its text need not fit the context."""
    prompt, special = model.render(body), body.add_special_tokens
    pictured = model.with_images(prompt, special, body.mm_processor_kwargs)
    return pictured.ids if pictured else model.tokenize("messages", prompt.text, special)


def names_a_tool(choice: str | Json | None) -> bool:
    return isinstance(choice, dict) and choice.get("type") != "allowed_tools"


def _calls(body: ChatBody) -> Calls | None:
    offered = _tools(body.tools or [])
    mode, tools = _chosen(body.tool_choice, offered)
    if mode == "none" or (mode == "auto" and not tools):
        return None
    if not tools:
        raise InvalidRequestError("tool_choice needs tools", "tool_choice")
    # A response format binds only the content. The other fields bind the whole text.
    shape = body.shape_field
    is_text_bound = shape not in (None, "response_format")
    if mode == "required" and is_text_bound:
        raise InvalidRequestError(f"{shape} cannot shape a reply that must be a tool call", shape)
    is_narrowed = len(tools) < len(offered) or any(tool.is_strict for tool in tools.values())
    calls = Calls(
        tools,
        is_required=mode == "required",
        is_parallel=body.parallel_tool_calls and not names_a_tool(body.tool_choice),
        is_enforced=not is_text_bound and (is_narrowed or shape is not None),
        may_answer=mode == "auto" and shape is not None,
    )
    for schema, is_strict in tools.values():
        if schema["type"] != "object" and (calls.is_required or (is_strict and calls.is_enforced)):
            raise checks.refuse("tools", "given parameters of type object", schema["type"])
    return calls


def _tools(listed: list[Json]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for tool in listed:
        function = tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, dict):
            raise checks.refuse("tools", "a list of function tools", tool)
        name = checks.text("tools", function.get("name"))
        if not 0 < len(name) <= limits.MAX_PHRASE_CHARS or name in tools:
            raise checks.refuse("tools", "named, each with a short name of its own", name)
        schema = function.get("parameters") or NO_ARGUMENTS
        if not isinstance(schema, dict):
            raise checks.refuse("tools", "given parameters as a JSON schema", function)
        tools[name] = Tool({"type": "object", **schema}, bool(function.get("strict")))
    return tools


def _chosen(choice: str | Json | None, tools: dict[str, Tool]) -> tuple[str, dict[str, Tool]]:
    """Whether calls are none, auto or required, and the tools that they may be of."""
    if not isinstance(choice, dict):
        if choice not in (None, "none", "auto", "required"):
            raise checks.refuse("tool_choice", "none, auto, required or an object", choice)
        return choice or "auto", tools
    if names_a_tool(choice):
        return "required", _named([choice], tools)
    allowed = choice.get("allowed_tools")
    if not isinstance(allowed, dict) or allowed.get("mode") not in ("auto", "required"):
        raise checks.refuse("tool_choice", "given allowed tools, in mode auto or required", allowed)
    return allowed["mode"], _named(checks.items("tool_choice", allowed.get("tools")), tools)


def _named(choices: list[Any], tools: dict[str, Tool]) -> dict[str, Tool]:
    named = {}
    for choice in choices:
        function = choice.get("function") if isinstance(choice, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or name not in tools:
            raise checks.refuse("tool_choice", "one of the functions in tools", name or choice)
        named[name] = tools[name]
    return named
