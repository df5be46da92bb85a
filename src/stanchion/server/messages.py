"""Anthropic's POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar

import msgspec

from stanchion.server.blocks import (
    INEXPRESSIBLE,
    Block,
    BlockExchange,
    as_chat,
    function_call,
    function_tool,
    objects,
)
from stanchion.server.errors import anthropic_error_body
from stanchion.server.exchange import Json
from stanchion.server.frontend import Frontend
from stanchion.server.schemas import Body, Unsupported
from stanchion.server.tokens import tokenize
from stanchion.types import checks
from stanchion.types.errors import RequestError

TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}

# For each kind of block, its delta's type and the key that holds the text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesBody(Body, kw_only=True):
    unsupported: ClassVar[Unsupported] = {**INEXPRESSIBLE, "container": (), "mcp_servers": ([],)}

    messages: list[dict[str, Any]]
    system: str | list[Any] | None = None
    stop_sequences: list[str] | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: dict[str, Any] = msgspec.field(default_factory=dict)
    thinking: dict[str, Any] = msgspec.field(default_factory=dict)
    output_config: dict[str, Any] = msgspec.field(default_factory=dict)


def _translate(frontend: Frontend, fields: Json) -> Json:
    body = frontend.parse(fields, MessagesBody)
    messages = [{"role": "system", "content": body.system}] if body.system else []
    messages += [turn for message in body.messages for turn in _turns(message)]
    chat: Json = {
        "messages": messages,
        "stop": body.stop_sequences,
        "reasoning_effort": body.output_config.get("effort"),
    }
    if messages and messages[-1]["role"] == "assistant":  # the reply goes on from it
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    if body.thinking.get("type") == "disabled":
        chat["reasoning_effort"] = "none"
    if frontend.config.reasoning_parser:  # without one there is no thinking to bound
        chat["thinking_token_budget"] = body.thinking.get("budget_tokens")
    chat["include_reasoning"] = body.thinking.get("display") != "omitted"
    if format_ := body.output_config.get("format"):
        chat["response_format"] = {"type": "json_schema", "json_schema": format_}
    return as_chat(fields, chat | _tools(body))


def _tools(body: MessagesBody) -> Json:
    if other := [tool["type"] for tool in body.tools if tool.get("type") not in (None, "custom")]:
        raise checks.refuse("tools", "the client's own, with an input_schema", other[0])
    kind = str(body.tool_choice.get("type", "auto"))
    if kind != "tool" and kind not in TOOL_CHOICES:
        raise checks.refuse("tool_choice", "of type auto, any, tool or none", kind)
    choice = TOOL_CHOICES.get(kind, {"function": body.tool_choice})
    return {
        "tools": [function_tool(tool, "input_schema") for tool in body.tools] or None,
        "tool_choice": None if choice == "auto" else choice,
        "parallel_tool_calls": not body.tool_choice.get("disable_parallel_tool_use"),
    }


def _turns(message: Json) -> Iterator[Json]:
    """Each result of a tool is a turn of its own, ahead of the rest of its message."""
    content = message.get("content")
    blocks = [{"text": content}] if isinstance(content, str) else objects("messages", content)
    turn: Json = {}
    for block in blocks:
        kind = block.get("type")
        if kind == "tool_result":
            result = {"tool_call_id": block.get("tool_use_id"), "content": block.get("content")}
            yield {"role": "tool"} | result
        elif kind == "tool_use":
            call = function_call(block.get("id"), block.get("name"), block.get("input"))
            turn.setdefault("tool_calls", []).append(call)
        elif kind == "thinking":
            turn["reasoning"] = block.get("thinking")
        elif kind != "redacted_thinking":
            turn.setdefault("content", []).append(block)
    if turn or not blocks:
        yield {"role": message.get("role")} | turn


def count_tokens(frontend: Frontend, fields: Json, request_id: str | None = None) -> Json:
    return {"input_tokens": tokenize(frontend, _translate(frontend, fields))["count"]}


class Message(BlockExchange):
    def __init__(self, frontend: Frontend, fields: Json, request_id: str | None = None) -> None:
        limit = {"max_tokens": checks.integer("max_tokens", fields.get("max_tokens"), 1)}
        super().__init__(frontend, _translate(frontend, fields) | limit, "msg_", request_id)

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.result()}

    def open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _word(block)}

    def grow(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = DELTAS[block.kind]
        delta = {"type": kind, key: text}
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def close(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def end(self, error: RequestError | None) -> Iterator[Json]:
        if error is not None:
            yield anthropic_error_body(error)
        else:
            yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
            yield {"type": "message_stop"}

    def result(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": list(map(_word, self.blocks)),
            "usage": self._usage(),
            **self._ending(),
        }

    def _ending(self) -> Json:
        total, sequence = self.total, None
        if total.finish_reason != "stop":
            reason = "max_tokens" if total.finish_reason else None
        elif isinstance(total.stop_reason, str):
            reason, sequence = "stop_sequence", total.stop_reason
        else:
            has_calls = any(block.kind == "call" for block in self.blocks)
            reason = "tool_use" if has_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Anthropic counts cached tokens apart from the rest of the input."""
        cached = self.total.cached_tokens
        return {
            "input_tokens": len(self.jobs[0].prompt) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self.total.tokens),
        }


def _word(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    arguments = msgspec.Raw(b"{}")
    with suppress(msgspec.DecodeError, RecursionError):  # it is empty, or was cut short
        arguments = msgspec.json.decode(block.text, type=msgspec.Raw)
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}
