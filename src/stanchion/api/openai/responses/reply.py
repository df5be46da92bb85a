"""POST /v1/responses, without stored state."""

import itertools
import json
import time
from collections.abc import Iterator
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
from stanchion.server.errors import error_body
from stanchion.server.exchange import Json
from stanchion.server.frontend import Frontend
from stanchion.server.schemas import Body, Unsupported
from stanchion.types import checks
from stanchion.types.errors import RequestError

# The reply repeats these, whether or not they reach the prompt.
REPEATED = ("instructions", "metadata", "text", "tool_choice", "tools")

TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}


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


def _translate(body: ResponsesBody) -> Json:
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    chat: Json = {
        "messages": system + _messages(objects("input", items)),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.get("effort"),
    }
    if body.max_output_tokens is not None:
        chat["max_tokens"] = checks.integer("max_output_tokens", body.max_output_tokens, 1)
    if other := [tool.get("type") for tool in body.tools if tool.get("type") != "function"]:
        raise checks.refuse("tools", "of type function", other[0])
    chat["tools"] = [function_tool(tool, "parameters") for tool in body.tools] or None
    if (choice := body.tool_choice) != "auto":
        chat["tool_choice"] = {"function": choice} if isinstance(choice, dict) else choice
    if isinstance(format_ := body.text.get("format"), dict):
        chat["response_format"] = {"type": format_.get("type"), "json_schema": format_}
    elif format_ is not None:
        raise checks.refuse("text.format", "an object", format_)
    return chat


def _messages(items: list[Json]) -> list[Json]:
    """One turn of the assistant comes as several items: its reasoning, its text and its calls."""
    messages: list[Json] = []

    def turn(key: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or (key != "tool_calls" and key in last):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        kind = item.get("type") or "message"
        if kind == "message" and item.get("role") == "assistant":
            turn("content")["content"] = item.get("content")
        elif kind == "message":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        elif kind == "reasoning":
            parts = objects("input", item.get("content") or item.get("summary") or [])
            thought = "".join(checks.text("input", part.get("text")) for part in parts)
            turn("reasoning")["reasoning"] = thought
        elif kind == "function_call":
            call = function_call(item.get("call_id"), item.get("name"), item.get("arguments"))
            turn("tool_calls").setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
            messages.append({"role": "tool"} | result)
        else:
            raise checks.refuse("input", "messages, reasoning, function calls and outputs", kind)
    return messages


class ModelResponse(BlockExchange):
    def __init__(self, frontend: Frontend, fields: Json, request_id: str | None = None) -> None:
        self._request = frontend.parse(fields, ResponsesBody)
        for name in REPEATED:
            checks.text(name, json.dumps(getattr(self._request, name), ensure_ascii=False))
        chat = as_chat(fields, _translate(self._request))
        super().__init__(frontend, chat, "resp_", request_id)
        self._created = int(time.time())
        self._numbers = itertools.count()

    def begin(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def open(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        if block.kind != "call":
            item["content"] = []
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._block_event("content_part.added", block, part=_part(block))

    def grow(self, block: Block, text: str) -> Iterator[Json]:
        yield self._text_event("delta", block, delta=text)

    def close(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._text_event("done", block, name=block.name, arguments=block.text)
        else:
            yield self._text_event("done", block, text=block.text)
            yield self._block_event("content_part.done", block, part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def end(self, error: RequestError | None) -> Iterator[Json]:
        response = self.result()
        if error is not None:
            code = "invalid_prompt" if error.status == 400 else "server_error"
            cause = {"code": code, "message": error_body(error)["error"]["message"]}
            response |= {"status": "failed", "error": cause}
        yield self._event(response["status"], response=response)

    def result(self) -> Json:
        total, prompt = self.total, len(self.jobs[0].prompt)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": total.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(total.tokens),
            "output_tokens_details": {"reasoning_tokens": total.reasoning_tokens},
            "total_tokens": prompt + len(total.tokens),
        }
        done: Json = {"output": list(map(self._item, self.blocks)), "usage": usage}
        if total.finish_reason != "length":
            return self._response("completed") | done
        cause = {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._response("incomplete") | done | cause

    def _response(self, status: str) -> Json:
        request, params = self._request, self.jobs[0].params
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "metadata": request.metadata,
            "parallel_tool_calls": request.parallel_tool_calls,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "text": {"format": {"type": "text"}} | request.text,
            "tool_choice": request.tool_choice,
            "tools": request.tools,
            "store": False,
        }

    def _item(self, block: Block, status: str = "completed") -> Json:
        if self.total.finish_reason == "length" and block is self.blocks[-1]:
            status = "incomplete"
        item = {"id": _item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _block_event(self, name: str, block: Block, /, **fields: object) -> Json:
        place = {"item_id": _item_id(block), "output_index": block.index, "content_index": 0}
        return self._event(name, **place, **fields)

    def _text_event(self, stage: str, block: Block, **fields: object) -> Json:
        event = self._block_event(f"{TEXT_EVENTS[block.kind]}.{stage}", block, **fields)
        return event | {"logprobs": []} if block.kind == "content" else event


def _item_id(block: Block) -> str:
    return {"reasoning": "rs_", "content": "msg_", "call": "fc_"}[block.kind] + block.id


def _part(block: Block) -> Json:
    part = {"type": TEXT_EVENTS[block.kind], "text": block.text}
    return {**part, "annotations": []} if block.kind == "content" else part
