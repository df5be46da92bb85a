"""What /v1/responses and /v1/messages share: a chat, answered as a row of typed blocks."""

import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from stanchion.engine.generation import Delta
from stanchion.server.chat import admit_chat
from stanchion.server.exchange import Exchange, Json, event, reply_id
from stanchion.server.frontend import Frontend
from stanchion.server.schemas import ChatBody, Unsupported
from stanchion.text.pieces import merged
from stanchion.types import checks
from stanchion.types.errors import RequestError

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


def function_tool(tool: Json, schema_key: str) -> Json:
    function = {key: tool[key] for key in ("name", "description") if tool.get(key) is not None}
    function["parameters"] = tool.get(schema_key)
    return {
        "type": "function",
        "function": function | ({"strict": True} if tool.get("strict") else {}),
    }


def function_call(id_: object, name: object, arguments: object) -> Json:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass(slots=True)
class Block:
    index: int
    kind: str  # reasoning, content or call
    name: str  # of a call's tool
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockExchange(Exchange):
    """A subclass translates its request into a chat's fields, and words each event."""

    def __init__(self, frontend: Frontend, chat: Json, prefix: str, request_id: str | None) -> None:
        self.body = body = frontend.parse(chat, ChatBody)
        self.jobs = admit_chat(frontend, body)
        self.id, self.stream = reply_id(prefix, request_id or body.request_id), body.stream
        self.model = frontend.model_name(body.model)
        self.blocks: list[Block] = []
        self.total = Delta(0, self.jobs[0])  # all of the reply so far
        self._has_begun = False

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
        list(self._advance(choices[0]))
        return self.result()

    def events(self, delta: Delta) -> bytes:
        return _named_events(self._advance(delta))

    def last_events(self, error: RequestError | None) -> bytes:
        return _named_events([*self._begin_once(), *self.end(error)])

    def _begin_once(self) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from self.begin()

    def _advance(self, delta: Delta) -> Iterator[Json]:
        self.total.cached_tokens = delta.cached_tokens
        yield from self._begin_once()
        for kind, text in merged(delta.pieces):
            if kind == "call":
                yield from self._next_block(kind, text)
            elif kind == "arguments" or kind == "content" or self.body.include_reasoning:
                if kind != "arguments" and (not self.blocks or self.blocks[-1].kind != kind):
                    yield from self._next_block(kind)
                self.blocks[-1].parts.append(text)
                yield from self.grow(self.blocks[-1], text)
        if delta.finish_reason and not self.blocks:
            yield from self._next_block("content")  # clients read the first block unchecked
        self.total.extend(delta)
        if delta.finish_reason:
            yield from self.close(self.blocks[-1])

    def _next_block(self, kind: str, name: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self.close(self.blocks[-1])
        self.blocks.append(Block(len(self.blocks), kind, name))
        yield from self.open(self.blocks[-1])


def _named_events(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %b\n%b" % (data["type"].encode(), event(data)) for data in events)
