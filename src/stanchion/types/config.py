"""The engine's settings, under vLLM's names, and what is derived from them at start-up."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError, StartupError

FloatType = Literal["float16", "bfloat16", "float32"]

DTYPES: dict[str, FloatType] = {
    "auto": "float16",
    "half": "float16",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "float32": "float32",
}


@dataclass(frozen=True, slots=True)
class Speculation:
    """Drafts of up to `tokens`, from an earlier match of the last `shortest` to `longest`."""

    tokens: int
    shortest: int
    longest: int

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Read vLLM's `speculative_config`."""
        if not isinstance(config, Mapping):
            raise checks.refuse("speculative_config", "a JSON object", config)
        given = {key: value for key, value in config.items() if value is not None}
        methods = [given.pop(key) for key in ("method", "model") if key in given]
        if not methods or any(method not in ("ngram", "[ngram]") for method in methods):
            raise checks.refuse("the speculative method", "ngram", methods or None)
        tokens = checks.integer(
            "num_speculative_tokens", given.pop("num_speculative_tokens", None), 1, 256
        )
        longest = given.pop("prompt_lookup_max", given.get("prompt_lookup_min", 5))
        longest = checks.integer("prompt_lookup_max", longest, 1, 256)
        shortest = given.pop("prompt_lookup_min", longest)
        shortest = checks.integer("prompt_lookup_min", shortest, 1, longest)
        if given:
            raise InvalidRequestError(f"speculative_config has the unsupported key {min(given)}")
        return cls(tokens, shortest, longest)


@dataclass(frozen=True, slots=True)
class Grid:
    """How a model is split. Ranks are numbered stage by stage."""

    tensor_size: int = 1
    stages: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor_size * self.stages


UNSPLIT = Grid()


@dataclass(frozen=True, kw_only=True, slots=True)
class EngineConfig:
    """docs/configuration.md describes each field. None lets the engine choose."""

    model: str
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    download_dir: str | None = None
    chat_template: str | None = None
    generation_config: str = "auto"
    dtype: str = "auto"
    threads: int | None = None
    seed: int | None = None
    max_model_len: int | None = None
    max_logprobs: int = 20
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    block_size: int = 16
    num_gpu_blocks_override: int | None = None
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    speculative_config: Mapping[str, Any] | None = None
    quantization: str | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    distributed_executor_backend: str = "mp"
    device: str = "auto"
    backend: str = "auto"
    gpu_memory_utilization: float = 0.92
    enforce_eager: bool = False
    compilation_config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        try:
            self._check()
        except InvalidRequestError as error:
            raise StartupError(str(error)) from None

    def _check(self) -> None:
        for name, most in (
            ("threads", 1024),
            ("tensor_parallel_size", 1024),
            ("pipeline_parallel_size", 1024),
            ("max_model_len", 2**30),
            ("max_num_seqs", 2**20),
            ("max_num_batched_tokens", 2**30),
            ("block_size", 4096),
            ("num_gpu_blocks_override", 2**30),
            ("kv_cache_memory_bytes", 2**50),
        ):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), 1, most)
        checks.integer("max_logprobs", self.max_logprobs, -1)
        checks.positive("gpu_memory_utilization", self.gpu_memory_utilization, 1)
        if self.distributed_executor_backend not in ("mp", "uni", "ray"):
            name = "distributed_executor_backend"
            raise checks.refuse(name, "mp or ray", self.distributed_executor_backend)
        if self.distributed_executor_backend == "uni" and self.grid.ranks > 1:
            raise checks.refuse(
                "distributed_executor_backend", "mp or ray for a split model", "uni"
            )
        if self.dtype not in DTYPES:
            raise checks.refuse("dtype", f"one of {', '.join(DTYPES)}", self.dtype)
        _ = self.speculation, self.graph_sizes  # reading them checks them

    @property
    def grid(self) -> Grid:
        return Grid(self.tensor_parallel_size, self.pipeline_parallel_size)

    @property
    def graph_sizes(self) -> tuple[int, ...] | None:
        if self.enforce_eager:
            return ()
        name = "cudagraph_capture_sizes"
        sizes = (self.compilation_config or {}).get(name)
        if sizes is None:
            return None
        return tuple(sorted({checks.integer(name, n, 1, 2**16) for n in checks.items(name, sizes)}))

    @property
    def speculation(self) -> Speculation | None:
        config = self.speculative_config
        return None if config is None else Speculation.from_config(config)


@dataclass(frozen=True, slots=True)
class Rank:
    """One worker's place in a grid, and on its host. The defaults describe a lone worker."""

    grid: Grid = UNSPLIT
    index: int = 0
    device_index: int = 0  # among the accelerators that its process sees
    host_ranks: int = 1  # that share its host's cores and memory, itself included
    host_index: int = 0  # among those
    meeting_point: tuple[str, int] = ("", 0)  # the address at which rank 0 listens
    listener: int | None = None  # in rank 0, the descriptor of that socket

    @property
    def stage(self) -> int:
        return self.index // self.grid.tensor_size

    @property
    def shard(self) -> int:
        """Its place in its stage's tensor group."""
        return self.index % self.grid.tensor_size


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    """What a worker needs to load. It holds no scheduling flag."""

    folder: str
    dtype: str  # a key of DTYPES; each back end has its own meaning for "auto"
    threads: int | None
    quantization: str | None = None
    backend: str = "auto"
    device: str = "auto"
    memory_share: float = 0.92  # of an accelerator's memory
    graph_sizes: tuple[int, ...] | None = None  # to capture; None lets the back end choose
    rank: Rank = Rank()


@dataclass(frozen=True, slots=True)
class Device:
    """What a worker reports once its weights are loaded."""

    backend: str
    description: str
    weight_bytes: int
    cache_bytes_per_token: int
    cache_bytes: int  # that it can spare for the cache
    step_tokens: int  # in a step short enough not to stall a stream
    balance_rows: int  # at which arithmetic takes as long as reading the weights
    rank_bytes: tuple[int, ...] = ()  # weight_bytes, rank by rank
    kind: str = "cpu"  # as --device names it
    runs_ahead: bool = False  # it queues steps without waiting, and fills in LAST_SAMPLED


@dataclass(frozen=True, slots=True)
class CacheShape:
    pages: int
    page_size: int
    max_length: int  # of a sequence, in tokens


@dataclass(frozen=True, kw_only=True, slots=True)
class SchedulerConfig:
    cache: CacheShape
    vocab_size: int
    max_sequences: int
    step_tokens: int
    balance_rows: int
    steps_in_flight: int = 1
    runs_ahead: bool = False  # the worker fills in LAST_SAMPLED
    prefix_caching: bool = True
    chunking: bool = True
    speculation: Speculation | None = None
