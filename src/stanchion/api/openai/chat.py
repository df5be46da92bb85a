"""POST /v1/chat/completions."""

import uuid
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from stanchion.api.agents import admit_chat, names_a_tool
from stanchion.api.encoding import Json, LazyText
from stanchion.api.openai.common import OpenAIResponder, check_echo, prompt_text, token_ids
from stanchion.api.openai.logprobs import LogprobWriter
from stanchion.api.schemas import ChatBody
from stanchion.api.served import ServedModel
from stanchion.engine.reply import Delta
from stanchion.text.attachments import MARK
from stanchion.text.formats.pieces import merged
from stanchion.text.messages import normalise


class ChatResponder(OpenAIResponder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, fields: Json, request_id: str | None = None) -> None:
        body = model.parse(fields, ChatBody)
        super().__init__(model, body, admit_chat(model, body), request_id)
        self._body = replace(body, messages=[], tools=None, documents=None)
        self._tokenizer = model.engine.text.tokenizer
        self._writer = LogprobWriter(self._tokenizer, body.return_tokens_as_token_ids)
        self._calls = Counter[int]()  # begun so far, by choice
        self._echoed = ""
        if body.echo:
            (last,) = normalise(body.messages[-1:], attached=[])
            self._echoed = MARK.sub("", last["content"]) if last["role"] == "assistant" else ""
            check_echo(len(self._echoed), self.jobs[0].params.n)

    def whole(self, choices: list[Delta]) -> Json:
        return super().whole(choices) | self._about_prompt(choices[0])

    def choice(self, choice: Delta) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        calls: list[Json] = []
        for part in self._parts(choice):
            for call in part.pop("tool_calls", ()):
                if call.pop("index") == len(calls):
                    calls.append(call)
                else:
                    calls[-1]["function"] |= call["function"]
            message |= {key: message.get(key, "") + text for key, text in part.items()}
        message["content"] = self._echoed + message["content"]
        if not message["content"] and (calls or choice.reasoning_tokens):
            message["content"] = None
        return self._outcome(choice) | {
            "message": message | ({"tool_calls": calls} if calls else {})
        }

    def chunks(self, delta: Delta, is_first: bool) -> Iterator[Json]:
        def chunk(part: Json) -> Json:
            choice = {"index": delta.index, "delta": part, "logprobs": None, "finish_reason": None}
            return {"choices": [choice]}

        if is_first:
            yield chunk({"role": "assistant", "content": self._echoed}) | self._about_prompt(delta)
        *earlier, last = list(self._parts(delta)) or [{"content": ""}]
        yield from map(chunk, earlier)
        yield {"choices": [self._outcome(delta) | {"delta": last}]}

    def _parts(self, delta: Delta) -> Iterator[Json]:
        """Each piece as a stream's delta. A whole message is their sum."""
        for kind, text in merged(delta.pieces):
            if kind == "content":
                yield {"content": text}
            elif kind == "reasoning":
                if self._body.include_reasoning:
                    yield {"reasoning": text, "reasoning_content": text}
            else:
                call: Json = {"function": {"arguments": text}}
                if kind == "call":
                    self._calls[delta.index] += 1
                    call = {"id": f"chatcmpl-tool-{uuid.uuid4().hex}", "type": "function"}
                    call["function"] = {"name": text, "arguments": ""}
                yield {"tool_calls": [{"index": self._calls[delta.index] - 1, **call}]}

    def _outcome(self, delta: Delta) -> Json:
        """All of a choice but its message."""
        # As at OpenAI, a call that the client named ends with "stop".
        is_called = self._calls[delta.index] and not names_a_tool(self._body.tool_choice)
        reason = delta.finish_reason
        choice: Json = {
            "index": delta.index,
            "logprobs": self._writer.chat(delta) if self._body.logprobs else None,
            "finish_reason": "tool_calls" if is_called and reason == "stop" else reason,
            "stop_reason": delta.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = token_ids(delta)
        return choice

    def _about_prompt(self, delta: Delta) -> Json:
        about: Json = {}
        if self._body.prompt_logprobs is not None:
            about["prompt_logprobs"] = self._writer.prompt(delta)
        if self._body.return_token_ids:
            about["prompt_token_ids"] = delta.job.prompt
        if self._body.return_prompt_text:
            about["prompt_text"] = LazyText(prompt_text(delta.job, self._tokenizer))
        return about
