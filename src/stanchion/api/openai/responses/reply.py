"""Writes a response, and the events that build it."""

import itertools
import time
from collections.abc import Iterator

import msgspec

from stanchion.api.blocks import Block, BlockResponder, as_chat, json_object, named_events
from stanchion.api.encoding import Json
from stanchion.api.errors import error_body
from stanchion.api.openai.responses.request import ResponsesBody, translate
from stanchion.api.openai.responses.tools import Origin, Toolbox, custom_input
from stanchion.api.served import ServedModel
from stanchion.types import checks
from stanchion.types.errors import RequestError

# By the kind of a block, or of its tool.
ID_PREFIXES = {
    "reasoning": "rs_",
    "content": "msg_",
    "function": "fc_",
    "custom": "ctc_",
    "tool_search": "tsc_",
}
TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}


class ResponsesResponder(BlockResponder):
    def __init__(self, model: ServedModel, fields: Json, request_id: str | None = None) -> None:
        body = model.parse(fields, ResponsesBody)
        self._repeated = _repeated(body)
        toolbox = Toolbox(body.tools)
        super().__init__(model, as_chat(fields, translate(body, toolbox)), "resp_", request_id)
        self._origins, self._created = toolbox.origins, int(time.time())
        self._numbers = itertools.count()
        # Codex counts only events as signs of life, and OpenAI's client takes no other one first.
        brief = self._response("queued") | _repeated(ResponsesBody(input=""))
        created = {"type": "response.created", "sequence_number": 0, "response": brief}
        self.ping = b"".join(named_events([created]))

    def keep_alive(self) -> Iterator[bytes]:
        yield from named_events(self.begin_once())
        yield from named_events([{"type": "keepalive", "sequence_number": next(self._numbers)}])

    def begin(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def open(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._block_event("content_part.added", block, part=_part(block))

    def grow(self, block: Block, text: str) -> Iterator[Json]:
        # The other calls are known only once their arguments can be parsed.
        if self._kind(block) not in ("custom", "tool_search"):
            yield self._text_event("delta", block, delta=text)

    def close(self, block: Block) -> Iterator[Json]:
        item, kind = self._item(block), self._kind(block)
        if kind == "function":
            yield self._text_event("done", block, name=item["name"], arguments=item["arguments"])
        elif kind == "custom":
            yield self._text_event("delta", block, delta=item["input"])
            yield self._text_event("done", block, input=item["input"])
        elif block.kind != "call":
            yield self._text_event("done", block, text=block.text)
            yield self._block_event("content_part.done", block, part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def end(self, error: RequestError | None) -> Iterator[Json]:
        response = self.result()
        if error is not None:
            code = "invalid_prompt" if error.status == 400 else "server_error"
            cause = {"code": code, "message": error_body(error)["error"]["message"]}
            response |= {"status": "failed", "error": cause}
        yield self._event(response["status"], response=response)

    def result(self) -> Json:
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        done: Json = {"output": map(self._item, self.blocks), "usage": usage}
        if self.finish_reason != "length":
            return self._response("completed") | done
        cause = {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._response("incomplete") | done | cause

    def _response(self, status: str) -> Json:
        params = self.jobs[0].params
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": False,
            **self._repeated,
        }

    def _origin(self, call: Block) -> Origin:
        """A model may call a tool that it was not offered."""
        return self._origins.get(call.name) or Origin("function", call.name)

    def _kind(self, block: Block) -> str:
        return self._origin(block).kind if block.kind == "call" else block.kind

    def _item_id(self, block: Block) -> str:
        return ID_PREFIXES[self._kind(block)] + block.id

    def _item(self, block: Block) -> Json:
        item = {
            "id": self._item_id(block),
            "status": "completed" if block.is_whole else "incomplete",
        }
        if block.kind == "call":
            return item | _call(block, self._origin(block))
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _block_event(self, name: str, block: Block, /, **fields: object) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index, "content_index": 0}
        return self._event(name, **place, **fields)

    def _text_event(self, stage: str, block: Block, **fields: object) -> Json:
        event = self._block_event(f"{TEXT_EVENTS[self._kind(block)]}.{stage}", block, **fields)
        return event | {"logprobs": []} if block.kind == "content" else event


def _repeated(body: ResponsesBody) -> Json:
    """What a response repeats of its request, encoded once: a stream holds it three times."""
    fields: Json = {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": {"type": "text"}} | body.text,
        "tool_choice": body.tool_choice,
        "tools": body.tools,
    }
    for name, value in fields.items():
        try:
            fields[name] = msgspec.Raw(msgspec.json.encode(value))
        except UnicodeError:
            raise checks.not_text(name) from None
    return fields


def _call(block: Block, origin: Origin) -> Json:
    call: Json = {"call_id": f"call_{block.id}"}
    if origin.kind == "tool_search":
        search = {"execution": "client", "arguments": json_object(block.text)}
        return call | {"type": "tool_search_call"} | search
    call |= {"name": origin.name} | ({"namespace": origin.namespace} if origin.namespace else {})
    if origin.kind == "custom":
        return call | {"type": "custom_tool_call", "input": custom_input(block.text)}
    return call | {"type": "function_call", "arguments": block.text}


def _part(block: Block) -> Json:
    part = {"type": TEXT_EVENTS[block.kind], "text": block.text}
    return {**part, "annotations": []} if block.kind == "content" else part
