"""POST /v1/completions."""

from array import array
from collections.abc import Iterator
from itertools import chain
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace

from stanchion.api.encoding import Json, LazyText
from stanchion.api.openai.common import OpenAIResponder, check_echo, prompt_text, token_ids
from stanchion.api.openai.logprobs import CompletionLogprobs, LogprobWriter
from stanchion.api.openai.spelling import decoded_offsets
from stanchion.api.schemas import GenerationBody, Unsupported
from stanchion.api.served import ServedModel
from stanchion.engine.admission import Job
from stanchion.engine.reply import Delta
from stanchion.types import checks, limits


class CompletionBody(GenerationBody, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        **GenerationBody.unsupported,
        "suffix": ("",),
        "prompt_embeds": (),
        "thinking_token_budget": (),
    }

    prompt: str | list[Any]
    max_tokens: int | None = 16
    logprobs: int | None = None


class Echo(NamedTuple):
    """The measures of a prompt that is repeated."""

    chars: int
    offsets: "array[int]"  # of its tokens, if they are listed


NO_ECHO = Echo(0, array("i"))


class CompletionResponder(OpenAIResponder):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, fields: Json, request_id: str | None = None) -> None:
        body = model.parse(fields, CompletionBody)
        params = body.sampling_params(model.sampling_defaults, logprobs=body.logprobs)
        if body.echo and params.prompt_logprobs is None:
            params.prompt_logprobs = body.logprobs
            if params.max_tokens == 0:
                params.prompt_logprobs = body.logprobs or 0
        options = body.options("prompt", model.adapter(body.model))
        jobs = model.engine.admission.admit(_prompts(body.prompt), params, options)
        super().__init__(model, body, jobs, request_id)
        self._body, self._tokenizer = replace(body, prompt=""), model.engine.text.tokenizer
        self._writer = LogprobWriter(self._tokenizer, body.return_tokens_as_token_ids)
        self._logprobs: dict[int, CompletionLogprobs] = {}  # by unfinished choice
        self._echoes = [self._measure(job) if body.echo else NO_ECHO for job in jobs]
        check_echo(sum(echo.chars for echo in self._echoes), params.n)

    def choice(self, choice: Delta) -> Json:
        return self._choice(choice, is_first=True)

    def chunks(self, delta: Delta, is_first: bool) -> Iterator[Json]:
        yield {"choices": [self._choice(delta, is_first)]}

    def _choice(self, delta: Delta, is_first: bool) -> Json:
        body, job = self._body, delta.job
        choice: Json = {
            "index": delta.index,
            "text": delta.text,
            "logprobs": None if body.logprobs is None else self._scores(delta, is_first),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if body.echo and is_first:
            choice["text"] = LazyText(chain(prompt_text(job, self._tokenizer), [delta.text]))
        if body.prompt_logprobs is not None and is_first:
            choice["prompt_logprobs"] = self._writer.prompt(delta)
        if body.return_token_ids:
            choice["token_ids"] = token_ids(delta)
            choice["prompt_token_ids"] = job.prompt if is_first else None
        return choice

    def _scores(self, delta: Delta, is_first: bool) -> Json:
        echo = self._echoes[delta.index // delta.job.params.n] if is_first else NO_ECHO
        if is_first:
            self._logprobs[delta.index] = CompletionLogprobs(self._writer, delta.job, echo.chars)
        arrays = self._logprobs[delta.index].advance(delta, echo.offsets)
        if delta.finish_reason:
            del self._logprobs[delta.index]
        return arrays

    def _measure(self, job: Job) -> Echo:
        tokenizer, offsets = self._tokenizer, array("i")
        if self._body.logprobs is not None and job.text:
            offsets.extend(tokenizer.offsets(job.text, self._body.add_special_tokens))
        elif self._body.logprobs is not None:
            offsets.extend(decoded_offsets(tokenizer, job.prompt))
        return Echo(sum(map(len, prompt_text(job, tokenizer))), offsets)


def _prompts(given: str | list[Any]) -> list[object]:
    if isinstance(given, str) or not given or not isinstance(given[0], str | list):
        return [given]
    return checks.items("prompt", given, limits.MAX_PROMPTS)
