"""What the flags and a request may say about a model that gives vectors, under vLLM's names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError

Task = Literal["embed", "classify"]
Mode = Literal["first", "mean", "last"]

POOLING_TYPES: dict[str, Mode] = {"CLS": "first", "MEAN": "mean", "LAST": "last"}
CONVERSIONS: dict[str, Task | None] = {
    "auto": None,
    "none": None,
    "embed": "embed",
    "classify": "classify",
}
# --task is the older spelling of --runner and --convert.
TASKS = {
    "generate": ("generate", "auto"),
    "embed": ("pooling", "embed"),
    "embedding": ("pooling", "embed"),
    "classify": ("pooling", "classify"),
    "score": ("pooling", "auto"),
}
SERVED_BY = {
    "embed": "/v1/embeddings, /score or /rerank",
    "classify": "/classify, /score or /rerank",
}
ACTIVATION_KEYS = ("use_activation", "normalize", "activation", "softmax")  # they mean the same


class Pair(NamedTuple):
    """What a cross-encoder reads as one prompt."""

    query: str
    document: str


@dataclass(kw_only=True, slots=True)
class PoolingParams:
    """None takes the model's default. An embedding's activation is its normalisation."""

    dimensions: int | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None


@dataclass(frozen=True, slots=True)
class PoolingFlags:
    """None leaves it to the model's files."""

    pools: bool | None = None
    task: Task | None = None
    mode: Mode | None = None
    use_activation: bool | None = None
    dimensions: int | None = None

    @classmethod
    def read(cls, runner: str, convert: str, task: str, config: Mapping[str, Any] | None) -> Self:
        _one_of("runner", runner, "auto", "generate", "pooling")
        _one_of("convert", convert, *CONVERSIONS)
        _one_of("task", task, "auto", *TASKS)
        if task != "auto":
            if (runner, convert) != ("auto", "auto"):
                raise InvalidRequestError("use --runner and --convert, or the older --task")
            runner, convert = TASKS[task]
        if runner == "generate" and (CONVERSIONS[convert] or config):
            raise InvalidRequestError("--convert and --pooler-config need --runner pooling")
        pools = None if runner == "auto" and not CONVERSIONS[convert] else runner != "generate"
        return cls(pools, CONVERSIONS[convert], *_pooler_config({} if config is None else config))


def _pooler_config(config: object) -> tuple[Mode | None, bool | None, int | None]:
    if not isinstance(config, Mapping):
        raise checks.refuse("pooler_config", "a JSON object", config)
    given = {key: value for key, value in config.items() if value is not None}
    mode = use_activation = dimensions = None
    for key, value in given.items():
        if key in ("pooling_type", "seq_pooling_type"):
            _one_of(key, value, *POOLING_TYPES)
            mode = POOLING_TYPES[value]
        elif key in ACTIVATION_KEYS:
            _one_of(key, value, False, True)
            use_activation = bool(value)
        elif key == "dimensions":
            dimensions = checks.integer(key, value, 1)
        elif (key, value) != ("enable_chunked_processing", False):
            raise InvalidRequestError(f"pooler_config has the unsupported key {key}")
    return mode, use_activation, dimensions


def _one_of(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise checks.refuse(name, f"one of {', '.join(map(str, choices))}", value)
