"""The shapes of request bodies. Ranges are checked at admission, for every route alike."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from stanchion.engine.admission import Options
from stanchion.text.template import Chat
from stanchion.types.errors import InvalidRequestError
from stanchion.types.sampling import SamplingParams


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingBody(Body, kw_only=True):
    """Fields with the same name and meaning in SamplingParams. None takes the default."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None


SAMPLING_FIELDS = [
    field.name
    for field in dataclasses.fields(SamplingParams)
    if field.name in SamplingBody.__struct_fields__
]


class GenerationBody(SamplingBody, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    add_special_tokens: bool = True
    cache_salt: str | None = None
    priority: int = 0
    request_id: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def sampling_params(self, defaults: Mapping[str, Any], **overrides: Any) -> SamplingParams:
        if self.stream_options is not None and not self.stream:
            raise InvalidRequestError("stream_options needs stream to be true", "stream_options")
        if self.stream and self.prompt_logprobs:
            problem = "prompt_logprobs above 0 cannot be streamed"
            raise InvalidRequestError(problem, "prompt_logprobs")
        fields = {name: getattr(self, name) for name in SAMPLING_FIELDS} | overrides
        given = {name: value for name, value in fields.items() if value is not None}
        return SamplingParams(**{"max_tokens": None, **defaults, **given})

    def options(self, field: str) -> Options:
        return Options(field, self.add_special_tokens, self.cache_salt, self.priority)


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[Any]
    max_tokens: int | None = 16
    logprobs: int | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: list[Any]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def chat(self) -> Chat:
        return Chat(
            self.messages,
            self.tools,
            self.documents,
            self.add_generation_prompt,
            self.continue_final_message,
            self.chat_template_kwargs,
        )


class TokenizeBody(Body, kw_only=True):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ChatBody, kw_only=True):
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]
