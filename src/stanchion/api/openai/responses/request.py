"""Translates a request for a response into a chat."""

from typing import Any, ClassVar

import msgspec

from stanchion.api.blocks import INEXPRESSIBLE, Turn, objects, parts, text_part, tool_result
from stanchion.api.encoding import Json
from stanchion.api.openai.responses.tools import Toolbox, function_name
from stanchion.api.schemas import Body, Unsupported
from stanchion.types import checks

CALLS = ("function_call", "custom_tool_call", "tool_search_call")
OUTPUTS = ("function_call_output", "custom_tool_call_output")


class ResponsesBody(Body, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        **INEXPRESSIBLE,
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
        "include": ([], ["reasoning.encrypted_content"]),
    }

    input: str | list[Any]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = msgspec.field(default_factory=dict)
    reasoning: dict[str, Any] = msgspec.field(default_factory=dict)
    metadata: dict[str, Any] | None = None


def translate(body: ResponsesBody, toolbox: Toolbox) -> Json:
    """The toolbox gains the tools that the input brings."""
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    chat: Json = {
        "messages": system + _messages(objects("input", items), toolbox),
        "tools": toolbox.functions,
        "tool_choice": toolbox.choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.get("effort"),
    }
    if body.max_output_tokens is not None:
        chat["max_tokens"] = checks.integer("max_output_tokens", body.max_output_tokens, 1)
    if isinstance(format_ := body.text.get("format"), dict):
        chat["response_format"] = {"type": format_.get("type"), "json_schema": format_}
    elif format_ is not None:
        raise checks.refuse("text.format", "an object", format_)
    return chat


def _messages(items: list[Json], toolbox: Toolbox) -> list[Json]:
    """One turn of the assistant comes as several items: its reasoning, its text and its calls."""
    turns: list[Turn | Json] = []

    def reply() -> Turn:
        turn = turns[-1] if turns else None
        if not isinstance(turn, Turn):
            turns.append(turn := Turn("assistant"))
        return turn

    for item in items:
        kind = item.get("type") or "message"
        if kind == "message" and item.get("role") == "assistant":
            reply().content += parts("input", item.get("content"))
        elif kind == "message":
            turns.append({"role": item.get("role"), "content": item.get("content")})
        elif kind == "reasoning":
            thoughts = parts("input", item.get("content") or item.get("summary"))
            reply().thoughts += [checks.text("input", part.get("text")) for part in thoughts]
        elif kind in CALLS:
            is_custom = kind == "custom_tool_call"
            arguments = {"input": item.get("input")} if is_custom else item.get("arguments")
            reply().add_call(item.get("call_id"), function_name("input", item), arguments)
        elif kind in OUTPUTS:
            turns.append(tool_result(item.get("call_id"), parts("input", item.get("output"))))
        elif kind == "tool_search_output":
            found = objects("input", item.get("tools"))
            toolbox.add(found)
            names = ", ".join(Toolbox(found).origins) or "none"
            turns.append(tool_result(item.get("call_id"), [text_part(f"Tools found: {names}")]))
        elif kind == "additional_tools":
            toolbox.add(objects("input", item.get("tools")))
        else:
            raise checks.refuse("input", "messages, reasoning, and the client's own calls", kind)
    return [turn.message() if isinstance(turn, Turn) else turn for turn in turns]
