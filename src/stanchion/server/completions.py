"""POST /v1/completions."""

from collections.abc import Iterator
from typing import Any

from stanchion.engine.generation import Delta
from stanchion.engine.logprobs import ranked_prompt
from stanchion.server.exchange import Json, OpenAIExchange, check_echo
from stanchion.server.frontend import Frontend
from stanchion.server.logprobs import LogprobWriter
from stanchion.server.schemas import CompletionBody
from stanchion.types import checks, limits


class Completion(OpenAIExchange):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, frontend: Frontend, fields: Json, request_id: str | None = None) -> None:
        self._body = body = frontend.parse(fields, CompletionBody)
        super().__init__(frontend, body, request_id)
        engine = frontend.engine
        self._tokenizer = engine.text.tokenizer
        self._logprobs = LogprobWriter(self._tokenizer, body.return_tokens_as_token_ids)
        self._offsets: dict[int, int] = {}
        params = body.sampling_params(frontend.sampling_defaults, logprobs=body.logprobs)
        if body.echo and params.prompt_logprobs is None:
            params.prompt_logprobs = body.logprobs
            if params.max_tokens == 0:
                params.prompt_logprobs = body.logprobs or 0
        self.jobs = engine.admission.admit(_prompts(body.prompt), params, body.options("prompt"))
        # Decoded once and here, since a stream's first chunks are worded on the event loop.
        echoed = self.jobs if body.echo else []
        self._echoes = [job.text or self._tokenizer.decode(job.prompt) for job in echoed]
        check_echo(sum(map(len, self._echoes)), params.n)

    def choice(self, choice: Delta) -> Json:
        return self._word(choice, is_first=True)

    def chunks(self, delta: Delta, is_first: bool) -> Iterator[Json]:
        yield {"choices": [self._word(delta, is_first)]}

    def _word(self, delta: Delta, is_first: bool) -> Json:
        body, job = self._body, delta.job
        echoes = body.echo and is_first
        echoed = self._echoes[delta.index // job.params.n] if echoes else ""
        choice: Json = {
            "index": delta.index,
            "text": echoed + delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if body.logprobs is not None:
            choice["logprobs"], self._offsets[delta.index] = self._logprobs.completion(
                job.prompt[:1] if echoes else (),
                delta.prompt_scores + delta.tokens if echoes else delta.tokens,
                self._offsets.get(delta.index, 0),
            )
        if body.prompt_logprobs is not None and is_first:
            choice["prompt_logprobs"] = ranked_prompt(delta, self._tokenizer)
        if body.return_token_ids:
            choice["token_ids"] = [drawn.token for drawn in delta.tokens]
            choice["prompt_token_ids"] = list(job.prompt) if is_first else None
        return choice


def _prompts(given: str | list[Any]) -> list[object]:
    if isinstance(given, str) or not given or not isinstance(given[0], str | list):
        return [given]
    return checks.items("prompt", given, limits.MAX_PROMPTS)
