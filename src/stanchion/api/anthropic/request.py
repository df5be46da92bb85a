"""Translates a request for a message into a chat."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, ClassVar

import msgspec

from stanchion.api.anthropic.signatures import unseal
from stanchion.api.blocks import INEXPRESSIBLE, Turn, function_tool, parts, text_part, tool_result
from stanchion.api.encoding import Json
from stanchion.api.schemas import Body, Unsupported
from stanchion.types import checks

TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
TOOL_CHANGES = {
    "tool_reference": "available",
    "tool_addition": "available",
    "tool_removal": "no longer available",
}
# Claude Code opens its system prompt with this line, which differs between conversations.
BILLING_HEADER = "x-anthropic-billing-header:"


class MessagesBody(Body, kw_only=True):
    unsupported: ClassVar[Unsupported] = {**INEXPRESSIBLE, "container": (), "mcp_servers": ([],)}

    messages: list[dict[str, Any]]
    system: str | list[Any] | None = None
    stop_sequences: list[str] | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: dict[str, Any] = msgspec.field(default_factory=dict)
    thinking: dict[str, Any] = msgspec.field(default_factory=dict)
    output_config: dict[str, Any] = msgspec.field(default_factory=dict)
    output_format: dict[str, Any] | None = None  # the older name of output_config.format
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)


def translate(body: MessagesBody) -> Json:
    messages = [*_system(body.system), *_messages(body.messages)]
    chat: Json = {"messages": messages, "stop": body.stop_sequences}
    if messages and messages[-1]["role"] == "assistant":  # the reply goes on from it
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    if format_ := body.output_config.get("format") or body.output_format:
        chat["response_format"] = {"type": "json_schema", "json_schema": format_}
    return chat | _thinking(body) | _tools(body)


def _thinking(body: MessagesBody) -> Json:
    kind = body.thinking.get("type")
    effort = "none" if kind == "disabled" else body.output_config.get("effort")
    switch = {"enable_thinking": True} if kind in ("enabled", "adaptive") else {}
    return {"reasoning_effort": effort, "chat_template_kwargs": switch | body.chat_template_kwargs}


def _tools(body: MessagesBody) -> Json:
    if other := [tool["type"] for tool in body.tools if tool.get("type") not in (None, "custom")]:
        raise checks.refuse("tools", "the client's own, with an input_schema", other[0])
    kind = str(body.tool_choice.get("type", "auto"))
    if kind != "tool" and kind not in TOOL_CHOICES:
        raise checks.refuse("tool_choice", "of type auto, any, tool or none", kind)
    # Deferred tools are sent only as they are found. At the end they spoil least of the prefix.
    tools = sorted(body.tools, key=lambda tool: bool(tool.get("defer_loading")))
    keys = "name", "description", "input_schema", "strict"
    return {
        "tools": [function_tool(*map(tool.get, keys)) for tool in tools],
        "tool_choice": TOOL_CHOICES.get(kind, {"function": body.tool_choice}),
        "parallel_tool_calls": not body.tool_choice.get("disable_parallel_tool_use"),
    }


def _system(system: str | list[Any] | None) -> Iterator[Json]:
    blocks = []
    for block in parts("system", system or None):  # a gateway may have added blocks, or joined them
        if not (text := str(block.get("text"))).startswith(BILLING_HEADER):
            blocks.append(block)
        elif rest := text.partition("\n")[2]:
            blocks.append(text_part(rest))
    if blocks:
        yield {"role": "system", "content": blocks}


def _messages(messages: list[Json]) -> Iterator[Json]:
    """Neighbours of one role are one turn, as at Anthropic."""
    for role, run in groupby(messages, key=lambda message: message.get("role")):
        blocks = [block for message in run for block in parts("messages", message.get("content"))]
        yield from _turn(role, blocks)


def _turn(role: object, blocks: list[Json]) -> Iterator[Json]:
    """Each result of a tool is a message of its own, ahead of the rest of its turn."""
    turn = Turn(role)
    for block in blocks:
        kind = block.get("type")
        if kind == "tool_result":
            content = [p for own in parts("messages", block.get("content")) for p in _parts(own)]
            failure = [text_part("Error:")] if block.get("is_error") else []
            yield tool_result(block.get("tool_use_id"), failure + content)
        elif kind == "tool_use":
            turn.add_call(block.get("id"), block.get("name"), block.get("input"))
        elif kind == "thinking":
            thought = block.get("thinking") or unseal(block.get("signature"))
            turn.thoughts.append(checks.text("messages", thought))
        elif kind != "redacted_thinking":
            turn.content += _parts(block)
    if not blocks or any(block.get("type") != "tool_result" for block in blocks):
        yield turn.message()


def _parts(block: Json) -> list[Json]:
    if block.get("type") != "search_result":
        return [_as_text(block)]
    heading = [text_part(block[key]) for key in ("title", "source") if block.get(key)]
    return heading + parts("messages", block.get("content"))


def _as_text(block: Json) -> Json:
    """The model is shown all of `tools` anyway, so a reference to one needs only its name."""
    change = TOOL_CHANGES.get(str(block.get("type")))
    if change is None:
        return block
    tool = block.get("tool")
    name = tool.get("name") if isinstance(tool, dict) else block.get("tool_name")
    if not isinstance(name, str):
        raise checks.refuse("messages", "given tools by their names in tools", block)
    return text_part(f"The tool {name} is {change}.")
