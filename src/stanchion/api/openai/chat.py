"""POST /v1/chat/completions."""

import uuid
from collections import Counter
from collections.abc import Iterator

from stanchion.engine.admission import Job
from stanchion.engine.generation import Delta
from stanchion.engine.logprobs import ranked_prompt
from stanchion.server.agents import layout_of
from stanchion.server.exchange import Json, OpenAIExchange, check_echo
from stanchion.server.frontend import Frontend
from stanchion.server.logprobs import LogprobWriter
from stanchion.server.schemas import ChatBody
from stanchion.text.messages import normalise
from stanchion.text.pieces import merged
from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError


def admit_chat(frontend: Frontend, body: ChatBody) -> list[Job]:
    admission = frontend.engine.admission
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    top = admission.top_logprobs("top_logprobs", body.top_logprobs)
    defaults = dict(frontend.sampling_defaults)
    if defaults.get("max_tokens", 0) > admission.max_length:
        del defaults["max_tokens"]
    if body.max_completion_tokens is not None:
        body.max_tokens = checks.integer("max_completion_tokens", body.max_completion_tokens, 1)
    params = body.sampling_params(defaults, logprobs=top if body.logprobs else None)
    prompt = frontend.render(body)
    layout = layout_of(frontend, body, prompt)
    return admission.admit([prompt], params, body.options("messages", layout))


class ChatCompletion(OpenAIExchange):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, frontend: Frontend, fields: Json, request_id: str | None = None) -> None:
        self._body = body = frontend.parse(fields, ChatBody)
        super().__init__(frontend, body, request_id)
        self._tokenizer = frontend.engine.text.tokenizer
        self._logprobs = LogprobWriter(self._tokenizer, body.return_tokens_as_token_ids)
        self.jobs = admit_chat(frontend, body)
        self._calls = Counter[int]()  # begun so far, by choice
        self._echoed = ""
        if body.echo:
            (last,) = normalise(body.messages[-1:], keep_developer=True)
            self._echoed = last["content"] if last["role"] == "assistant" else ""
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
        return self._word(choice) | {"message": message | ({"tool_calls": calls} if calls else {})}

    def chunks(self, delta: Delta, is_first: bool) -> Iterator[Json]:
        def chunk(part: Json) -> Json:
            choice = {"index": delta.index, "delta": part, "logprobs": None, "finish_reason": None}
            return {"choices": [choice]}

        if is_first:
            yield chunk({"role": "assistant", "content": self._echoed}) | self._about_prompt(delta)
        *earlier, last = list(self._parts(delta)) or [{"content": ""}]
        yield from map(chunk, earlier)
        yield {"choices": [self._word(delta) | {"delta": last}]}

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

    def _word(self, delta: Delta) -> Json:
        # As at OpenAI, a call that the client named ends with "stop".
        is_called = self._calls[delta.index] and not isinstance(self._body.tool_choice, dict)
        reason = delta.finish_reason
        choice: Json = {
            "index": delta.index,
            "logprobs": self._logprobs.chat(delta.tokens) if self._body.logprobs else None,
            "finish_reason": "tool_calls" if is_called and reason == "stop" else reason,
            "stop_reason": delta.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = [drawn.token for drawn in delta.tokens]
        return choice

    def _about_prompt(self, delta: Delta) -> Json:
        about: Json = {}
        if self._body.prompt_logprobs is not None:
            about["prompt_logprobs"] = ranked_prompt(delta, self._tokenizer)
        if self._body.return_token_ids:
            about["prompt_token_ids"] = list(delta.job.prompt)
        if self._body.return_prompt_text:
            about["prompt_text"] = delta.job.text or self._tokenizer.decode(delta.job.prompt)
        return about
