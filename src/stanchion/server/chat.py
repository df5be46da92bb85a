"""POST /v1/chat/completions."""

from collections.abc import Iterator

from stanchion.engine.generation import Delta
from stanchion.engine.logprobs import ranked_prompt
from stanchion.server.exchange import Json, OpenAIExchange
from stanchion.server.frontend import Frontend
from stanchion.server.logprobs import LogprobWriter
from stanchion.server.schemas import ChatBody
from stanchion.text.messages import normalise
from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError


class ChatCompletion(OpenAIExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, frontend: Frontend, fields: Json, request_id: str | None = None) -> None:
        self._body = body = frontend.parse(fields, ChatBody)
        super().__init__(frontend, body, request_id)
        engine = frontend.engine
        self._tokenizer = engine.text.tokenizer
        self._logprobs = LogprobWriter(self._tokenizer, body.return_tokens_as_token_ids)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        top = engine.admission.top_logprobs("top_logprobs", body.top_logprobs)
        defaults = dict(engine.text.sampling_defaults)
        if defaults.get("max_tokens", 0) > engine.admission.max_length:
            del defaults["max_tokens"]
        if body.max_completion_tokens is not None:
            body.max_tokens = checks.integer("max_completion_tokens", body.max_completion_tokens, 1)
        params = body.sampling_params(defaults, logprobs=top if body.logprobs else None)
        prompt = engine.text.template.render(body.chat())
        self.jobs = engine.admission.admit([prompt], params, body.options("messages"))
        self._echoed = ""
        if body.echo:
            (last,) = normalise(body.messages[-1:], keep_developer=True)
            self._echoed = last["content"] if last["role"] == "assistant" else ""

    def whole(self, choices: list[Delta]) -> Json:
        return super().whole(choices) | self._about_prompt(choices[0])

    def choice(self, choice: Delta) -> Json:
        message = {"role": "assistant", "content": self._echoed + choice.text}
        return self._word(choice) | {"message": message}

    def chunks(self, delta: Delta, is_first: bool) -> Iterator[Json]:
        if is_first:
            opening = {"role": "assistant", "content": self._echoed}
            choice = {
                "index": delta.index,
                "delta": opening,
                "logprobs": None,
                "finish_reason": None,
            }
            yield {"choices": [choice]} | self._about_prompt(delta)
        yield {"choices": [self._word(delta) | {"delta": {"content": delta.text}}]}

    def _word(self, delta: Delta) -> Json:
        choice: Json = {
            "index": delta.index,
            "logprobs": self._logprobs.chat(delta.tokens) if self._body.logprobs else None,
            "finish_reason": delta.finish_reason,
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
        return about
