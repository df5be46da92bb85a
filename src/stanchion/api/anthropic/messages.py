"""Anthropic's POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator

from stanchion.api.agents import chat_tokens
from stanchion.api.anthropic.errors import anthropic_error_body
from stanchion.api.anthropic.request import MessagesBody, translate
from stanchion.api.anthropic.signatures import seal
from stanchion.api.blocks import Block, BlockResponder, as_chat, json_object, named_events
from stanchion.api.encoding import Json
from stanchion.api.schemas import ChatBody
from stanchion.api.served import ServedModel
from stanchion.engine.reply import Delta
from stanchion.types import checks
from stanchion.types.errors import RequestError

# For each kind of block, its delta's type and the key that holds the text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(model: ServedModel, fields: Json, request_id: str | None = None) -> Json:
    chat = model.parse(as_chat(fields, translate(model.parse(fields, MessagesBody))), ChatBody)
    return {"input_tokens": len(chat_tokens(model, chat))}


class MessagesResponder(BlockResponder):
    ping = b"".join(named_events([{"type": "ping"}]))

    def __init__(self, model: ServedModel, fields: Json, request_id: str | None = None) -> None:
        limit = checks.integer("max_tokens", fields.get("max_tokens"), 0)
        body = model.parse(fields, MessagesBody)
        self._only_caches, self._seals = limit == 0, body.thinking.get("display") == "omitted"
        # The field is required, so clients send a large number that knows nothing of the model.
        chat = translate(body) | {"max_tokens": min(limit or 1, model.engine.admission.max_length)}
        if model.chat_format.can_bound_thinking:  # the budget is required, whatever the model
            chat["thinking_token_budget"] = body.thinking.get("budget_tokens")
        super().__init__(model, as_chat(fields, chat), "msg_", request_id)

    def keep_alive(self) -> Iterator[bytes]:
        """Claude Code gives up after ten minutes of nothing but pings."""
        yield self.ping
        if self.blocks and not self.finish_reason:
            yield from named_events([_delta(self.blocks[-1], *DELTAS[self.blocks[-1].kind], "")])

    def advance(self, delta: Delta) -> Iterator[Json]:
        if self._only_caches:  # one token is drawn and dropped, so that the whole prompt is run
            delta = Delta(0, delta.job, cached_tokens=delta.cached_tokens, finish_reason="length")
        return super().advance(delta)

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.result()}

    def open(self, block: Block) -> Iterator[Json]:
        content = self._content(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def grow(self, block: Block, text: str) -> Iterator[Json]:
        if not self._is_sealed(block):
            yield _delta(block, *DELTAS[block.kind], text)

    def close(self, block: Block) -> Iterator[Json]:
        if self._is_sealed(block):
            yield _delta(block, "signature_delta", "signature", seal(block.text))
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
            "content": map(self._content, self.blocks),
            "usage": self._usage(),
            **self._ending(),
        }

    def _is_sealed(self, block: Block) -> bool:
        return self._seals and block.kind == "reasoning"

    def _content(self, block: Block) -> Json:
        if self._is_sealed(block) and block.data:
            return {"type": "thinking", "thinking": "", "signature": seal(block.text)}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        call = {"id": f"toolu_{block.id}", "name": block.name, "input": json_object(block.text)}
        return {"type": "tool_use"} | call

    def _ending(self) -> Json:
        sequence = None
        if self.finish_reason != "stop":
            reason = "max_tokens" if self.finish_reason else None
        elif isinstance(self.stop_reason, str):
            reason, sequence = "stop_sequence", self.stop_reason
        else:
            has_calls = any(block.kind == "call" for block in self.blocks)
            reason = "tool_use" if has_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Anthropic counts cached tokens apart from the rest of the input."""
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
        }


def _delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
