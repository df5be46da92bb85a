"""What /v1/responses and /v1/messages share: a chat, answered as a row of typed blocks."""

import uuid
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from stanchion.api.agents import admit_chat
from stanchion.api.encoding import Json, event
from stanchion.api.responder import Responder, reply_id
from stanchion.api.schemas import ChatBody, Unsupported
from stanchion.api.served import ServedModel
from stanchion.engine.reply import Delta
from stanchion.text.formats.pieces import merged
from stanchion.types import checks
from stanchion.types.errors import RequestError
from stanchion.types.request import FinishReason

# A chat's fields that these routes spell in their own way, and those whose output they cannot hold.
TRANSLATED = ("messages", "tools", "tool_choice", "stream_options")
INEXPRESSIBLE: Unsupported = {
    "n": (1,),
    "echo": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_prompt_text": (False,),
}


def as_chat(fields: Json, translated: Json) -> Json:
    """A chat's other fields, such as top_k and seed, mean the same on every route."""
    others = {name: value for name, value in fields.items() if name not in TRANSLATED}
    return others | {name: value for name, value in translated.items() if value is not None}


def objects(name: str, value: object) -> list[Json]:
    listed = checks.items(name, value)
    if not all(isinstance(item, dict) for item in listed):
        raise checks.refuse(name, "a list of objects", value)
    return [item for item in listed if isinstance(item, dict)]


def text_part(text: object) -> Json:
    return {"type": "text", "text": text}


def parts(name: str, content: object) -> list[Json]:
    """Content is null, a string, or a list of strings and typed parts."""
    listed = content if isinstance(content, list) else [] if content is None else [content]
    return objects(name, [text_part(part) if isinstance(part, str) else part for part in listed])


def function_tool(name: object, description: object, schema: object, strict: object = None) -> Json:
    described = {} if description is None else {"description": description}
    function = {"name": name, **described, "parameters": schema}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def tool_result(call_id: object, content: list[Json]) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def json_object(arguments: str) -> msgspec.Raw:
    """A call's arguments, for an API that gives them as an object."""
    try:
        return msgspec.Raw(msgspec.json.format(arguments.encode(), indent=-1))  # on one line
    except (msgspec.DecodeError, RecursionError):  # they are empty, or were cut short
        return msgspec.Raw(b"{}")


@dataclass(slots=True)
class Turn:
    """A chat message, gathered from the blocks that it came in."""

    role: object
    content: list[Json] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def add_call(self, id_: object, name: object, arguments: object) -> None:
        function = {"name": name, "arguments": arguments}
        self.calls.append({"id": id_, "type": "function", "function": function})

    def message(self) -> Json:
        message = {"role": self.role, "content": self.content, "tool_calls": self.calls}
        return message | {"reasoning": "".join(self.thoughts) or None}


@dataclass(slots=True)
class Block:
    index: int
    kind: str  # reasoning, content or call
    name: str  # of a call's tool
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    data: bytearray = field(default_factory=bytearray)
    is_whole: bool = False  # it has ended, and was not cut short

    @property
    def text(self) -> str:
        return self.data.decode()


class BlockResponder(Responder):
    """A subclass translates its request into a chat's fields, and writes each event."""

    def __init__(self, model: ServedModel, chat: Json, prefix: str, request_id: str | None) -> None:
        body = model.parse(chat, ChatBody)
        self.jobs = admit_chat(model, body)
        self.id, self.stream = reply_id(prefix, request_id or body.request_id), body.stream
        self.model = model.name(body.model)
        self.blocks: list[Block] = []
        self.prompt_tokens = len(self.jobs[0].prompt)
        self.cached_tokens = self.output_tokens = self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self._includes_reasoning, self._has_begun = body.include_reasoning, False

    @abstractmethod
    def begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def end(self, error: RequestError | None) -> Iterator[Json]: ...

    @abstractmethod
    def result(self) -> Json: ...

    def whole(self, choices: list[Delta]) -> Json:
        deque(self.advance(choices[0]), maxlen=0)
        return self.result()

    def events(self, delta: Delta) -> Iterator[bytes]:
        yield from named_events(self.advance(delta))

    def last_events(self, error: RequestError | None) -> Iterator[bytes]:
        yield from named_events(self.begin_once())
        yield from named_events(self.end(error))

    def begin_once(self) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from self.begin()

    def advance(self, delta: Delta) -> Iterator[Json]:
        self.cached_tokens = delta.cached_tokens
        yield from self.begin_once()
        for kind, text in merged(delta.pieces):
            if kind == "call":
                yield from self._next_block(kind, text)
            elif kind != "reasoning" or self._includes_reasoning:
                if kind != "arguments" and (not self.blocks or self.blocks[-1].kind != kind):
                    yield from self._next_block(kind)
                self.blocks[-1].data += text.encode()
                yield from self.grow(self.blocks[-1], text)
        self.output_tokens += len(delta.tokens)
        self.reasoning_tokens += delta.reasoning_tokens
        if delta.finish_reason:
            self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason
            if self.output_tokens and not self.blocks:
                yield from self._next_block("content")  # clients read the first block unchecked
            yield from self._close_last()

    def _next_block(self, kind: str, name: str = "") -> Iterator[Json]:
        yield from self._close_last()
        self.blocks.append(Block(len(self.blocks), kind, name))
        yield from self.open(self.blocks[-1])

    def _close_last(self) -> Iterator[Json]:
        if self.blocks:
            self.blocks[-1].is_whole = self.finish_reason != "length"
            yield from self.close(self.blocks[-1])


def named_events(events: Iterable[Json]) -> Iterator[bytes]:
    for data in events:
        yield from event(data, data["type"])
