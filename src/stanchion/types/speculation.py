"""What `--speculative-config` asks for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError

DraftMethod = Literal["draft_model", "mtp", "eagle3"]
NGRAM = ("ngram", "[ngram]")
MOST_TOKENS = 256
# vLLM's ways to trade speed or fidelity. Drafts here are exact, and use the target's own noise.
IDLE_KEYS = ("draft_sample_method", "enforce_eager", "disable_padded_drafter_batch")


@dataclass(frozen=True, slots=True)
class DraftChoice:
    """The weights that guess: a model, or a head on the target's states."""

    method: DraftMethod | None  # None leaves it to their config.json
    model: str | None = None  # None is the target's own checkpoint
    revision: str | None = None
    quantization: str | None = None
    max_length: int | None = None  # of the contexts that it guesses in
    tensor_size: int = 1


@dataclass(frozen=True, slots=True)
class Speculation:
    """Drafts of up to `tokens`.

    Without a `draft`, they come from an earlier match of the last `shortest` to `longest` tokens.
    """

    tokens: int
    shortest: int = 0
    longest: int = 0
    draft: DraftChoice | None = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Read vLLM's `speculative_config`."""
        if not isinstance(config, Mapping):
            raise checks.refuse("speculative_config", "a JSON object", config)
        given = {k: v for k, v in config.items() if v is not None and k not in IDLE_KEYS}
        method, model = _text(given, "method"), _text(given, "model")
        is_ngram = (method or model) in NGRAM and model in (None, *NGRAM)
        draft = None if is_ngram else _draft_choice(method, model, given)
        count = given.pop("num_speculative_tokens", 1 if draft and draft.method == "mtp" else None)
        shortest, longest = _lookup_range(given) if is_ngram else (0, 0)
        if given:
            raise InvalidRequestError(f"speculative_config has the unsupported key {min(given)}")
        tokens = checks.integer("num_speculative_tokens", count, 1, MOST_TOKENS)
        return cls(tokens, shortest, longest, draft)


def _text(given: dict[str, Any], key: str) -> str | None:
    value = given.pop(key, None)
    if not isinstance(value, str | None):
        raise checks.refuse(f"the speculative {key}", "a string", value)
    return value


def _lookup_range(given: dict[str, Any]) -> tuple[int, int]:
    longest = given.pop("prompt_lookup_max", given.get("prompt_lookup_min", 5))
    longest = checks.integer("prompt_lookup_max", longest, 1, MOST_TOKENS)
    shortest = given.pop("prompt_lookup_min", longest)
    return checks.integer("prompt_lookup_min", shortest, 1, longest), longest


def _draft_choice(method: Any, model: str | None, given: dict[str, Any]) -> DraftChoice:
    if method is not None and method.endswith("_mtp"):  # vLLM has a name for each family's
        method = "mtp"
    if method is None and model is None and "quantization" in given:
        method = "draft_model"
    if method in NGRAM or (method and model in NGRAM):
        raise InvalidRequestError(f"the speculative method {method} cannot use the model {model}")
    if method not in get_args(DraftMethod) and (method or not model):
        raise checks.refuse("the speculative method", "ngram, draft_model, mtp or eagle3", method)
    quantization = _text(given, "quantization")
    if model is None and method == "eagle3":
        raise InvalidRequestError("the speculative method eagle3 needs a model")
    if model is None and method == "draft_model" and quantization is None:
        raise InvalidRequestError(
            "the speculative method draft_model needs a model, "
            "or a quantization with which the target drafts for itself"
        )
    length = given.pop("max_model_len", None)
    if length is not None:
        checks.integer("the speculative max_model_len", length, 1, 2**30)
    ranks = given.pop("draft_tensor_parallel_size", 1)
    ranks = checks.integer("draft_tensor_parallel_size", ranks, 1, 1024)
    return DraftChoice(method, model, _text(given, "revision"), quantization, length, ranks)
