"""The sampling parameters that users give, under vLLM's names."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from stanchion.types import checks, limits
from stanchion.types.errors import InvalidRequestError, StartupError
from stanchion.types.structured import StructuredOutputsParams

GREEDY_BELOW = 1e-5

# Keys of generation_config.json, and the sampling parameters that they are defaults for.
GENERATION_KEYS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "skip_special_tokens": "skip_special_tokens",
    "stop_strings": "stop",
}


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How to generate. A bad value raises ValueError; docs/api.md describes each field."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    stream_interval: int = 1

    def __post_init__(self) -> None:
        # Callers pass None to mean the default. Only for max_tokens does it mean more.
        for field in dataclasses.fields(self):
            if getattr(self, field.name) is None and field.name != "max_tokens":
                setattr(self, field.name, field.default)
        self._check_distribution()
        self._check_tokens()
        self._check_lengths()

    def clone(self) -> Self:
        """A checked copy that shares no list with this one."""
        return dataclasses.replace(self)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    def _check_distribution(self) -> None:
        self.n = checks.integer("n", self.n, 1, limits.MAX_N)
        self.temperature = checks.number("temperature", self.temperature, 0, 2)
        self.top_p = checks.positive("top_p", self.top_p, 1)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.positive("repetition_penalty", self.repetition_penalty)
        if self.seed is not None:
            self.seed = None if self.seed == -1 else checks.integer("seed", self.seed)
        if self.n > 1 and self.is_greedy:
            raise InvalidRequestError("n must be 1 at temperature 0: all choices are equal", "n")

    def _check_tokens(self) -> None:
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise checks.refuse("logit_bias", "a map of token ids to numbers", self.logit_bias)
            self.logit_bias = {
                _bias_id(key): min(100.0, max(-100.0, checks.number("logit_bias", bias)))
                for key, bias in self.logit_bias.items()
            }
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = checks.token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise checks.refuse("allowed_token_ids", "a list of at least one id", [])
        if self.structured_outputs is not None:
            self.structured_outputs = StructuredOutputsParams.checked(self.structured_outputs)
        self.stop_token_ids = checks.token_ids("stop_token_ids", self.stop_token_ids or [])
        self.bad_words = _phrases("bad_words", self.bad_words or [], limits.MAX_BAD_WORDS)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        self.stop = _phrases("stop", stop, limits.MAX_STOP_STRINGS)
        if self.stop and not self.detokenize:
            raise InvalidRequestError("stop strings need detokenize=True", "stop")

    def _check_lengths(self) -> None:
        self.stream_interval = checks.integer("stream_interval", self.stream_interval, 1)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 0)
            if self.min_tokens > self.max_tokens:
                wanted = f"at most max_tokens ({self.max_tokens})"
                raise checks.refuse("min_tokens", wanted, self.min_tokens)
        for name in ("logprobs", "prompt_logprobs", "truncate_prompt_tokens"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.integer(name, getattr(self, name), -1))
        if self.truncate_prompt_tokens == 0:
            raise checks.refuse("truncate_prompt_tokens", "-1 or at least 1", 0)
        if self.truncation_side not in (None, "left", "right"):
            raise checks.refuse("truncation_side", "left or right", self.truncation_side)


def sampling_defaults(generation_config: Mapping[str, Any], source: str) -> dict[str, Any]:
    stated = {name: generation_config.get(key) for key, name in GENERATION_KEYS.items()}
    defaults = {name: value for name, value in stated.items() if value is not None}
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise StartupError(f"{source}: {error}") from None
    return defaults


def _bias_id(key: object) -> int:
    if isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 20:
        key = int(key)
    return checks.token_ids("logit_bias", [key])[0]


def _phrases(name: str, values: object, most: int) -> list[str]:
    phrases = [checks.text(name, value) for value in checks.items(name, values, most)]
    if not all(0 < len(phrase) <= limits.MAX_PHRASE_CHARS for phrase in phrases):
        raise InvalidRequestError(
            f"each string in {name} must have 1 to {limits.MAX_PHRASE_CHARS} characters", name
        )
    return phrases
