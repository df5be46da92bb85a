"""The fields that routes share, and the chat that each API is translated into.

Ranges are checked at admission, for every route alike.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from stanchion.engine.admission import Options
from stanchion.text.formats.plan import PLAIN, ReplyPlan
from stanchion.types import checks
from stanchion.types.adapters import Adapter
from stanchion.types.errors import InvalidRequestError
from stanchion.types.sampling import SamplingParams

# Each field that would change a reply and is not built, with its harmless values.
Unsupported = Mapping[str, tuple[object, ...]]

OLDER_SHAPES = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")


class Body(msgspec.Struct, kw_only=True):
    unsupported: ClassVar[Unsupported] = {}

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
    logit_bias: Any = None  # checked in Python, since msgspec would keep the GIL for a huge one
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
    stream_interval: int | None = None


SAMPLING_FIELDS = [
    field.name
    for field in dataclasses.fields(SamplingParams)
    if field.name in SamplingBody.__struct_fields__
]


class GenerationBody(SamplingBody, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        "use_beam_search": (False,),
        "logprob_token_ids": ([],),
        "return_weight_versions": (False,),
        "logits_processors": ([],),
        "structural_tag": (),
        "guided_whitespace_pattern": (),
        "kv_transfer_params": ({},),
        "vllm_xargs": ({},),
    }

    best_of: int | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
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
        if self.best_of not in (None, self.n or 1):
            raise InvalidRequestError("best_of is not supported, unless it equals n", "best_of")
        fields = {name: getattr(self, name) for name in SAMPLING_FIELDS} | overrides
        fields["structured_outputs"] = self._shape()
        given = {name: value for name, value in fields.items() if value is not None}
        return SamplingParams(**{"max_tokens": None, **defaults, **given})

    def options(self, field: str, adapter: Adapter | None, plan: ReplyPlan = PLAIN) -> Options:
        shape_field = self.shape_field or ""
        special = self.add_special_tokens
        return Options(field, special, self.cache_salt, self.priority, plan, shape_field, adapter)

    @property
    def shape_field(self) -> str | None:
        """The field that asks for structured output."""
        names = ["structured_outputs", *OLDER_SHAPES]
        if self.response_format not in (None, {}) and self._format_type != "text":
            names.append("response_format")
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) > 1:
            raise InvalidRequestError(f"{given[0]} and {given[1]} cannot both be set", given[0])
        return given[0] if given else None

    @property
    def _format_type(self) -> object:
        return (self.response_format or {}).get("type")

    def _shape(self) -> Mapping[str, Any] | None:
        name = self.shape_field
        if name in OLDER_SHAPES:
            return {name.removeprefix("guided_"): getattr(self, name)}
        if name != "response_format":
            return self.structured_outputs
        if self._format_type == "json_object":
            return {"json_object": True}
        if self._format_type != "json_schema":
            raise checks.refuse(name, "of type text, json_object or json_schema", self._format_type)
        wrapper = getattr(self, name).get("json_schema")
        if not isinstance(wrapper, dict) or not isinstance(wrapper.get("schema"), dict):
            raise checks.refuse(name, "given a json_schema that holds a schema", wrapper)
        return {"json": wrapper["schema"]}


class ChatBody(GenerationBody, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        **GenerationBody.unsupported,
        "chat_template": (),
        "functions": ([],),
        "function_call": ("none",),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
    }

    messages: list[Any]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    thinking_token_budget: int | None = None
    return_prompt_text: bool = False
    documents: list[dict[str, Any]] | None = None
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] | None = None
