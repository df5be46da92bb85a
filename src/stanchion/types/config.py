"""The engine's settings, under vLLM's names."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError, StartupError
from stanchion.types.pooling import PoolingFlags
from stanchion.types.speculation import Speculation
from stanchion.types.structured import JsonStyle
from stanchion.types.transfer import Stores
from stanchion.types.worker import Grid

FloatType = Literal["float16", "bfloat16", "float32"]
Parsers = tuple[str | None, str | None]  # of tool calls and of reasoning

DTYPES: dict[str, FloatType] = {
    "half": "float16",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "float32": "float32",
}
MAX_IMAGES = 999
KV_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3")  # the last two are the same
PRODUCT_DTYPES = ("auto", "int16", "float32")


@dataclass(frozen=True, kw_only=True, slots=True)
class EngineConfig:
    """docs/configuration.md describes each field. None lets the engine choose."""

    model: str
    revision: str | None = None
    runner: str = "auto"
    convert: str = "auto"
    task: str = "auto"
    pooler_config: Mapping[str, Any] | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    download_dir: str | None = None
    chat_template: str | None = None
    generation_config: str = "auto"
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    product_dtype: str = "auto"
    language_model_only: bool = False
    limit_mm_per_prompt: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    allowed_local_media_path: str | None = None
    allowed_media_domains: Sequence[str] = ()
    threads: int | None = None
    seed: int | None = None
    max_model_len: int | None = None
    max_logprobs: int = 20
    stream_interval: int = 1
    structured_outputs_config: Mapping[str, Any] | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    long_prefill_token_threshold: int = 0  # 0 sets no limit
    request_memory_bytes: int = 1 << 30
    block_size: int = 16
    num_gpu_blocks_override: int | None = None
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True
    kv_offloading_size: float | None = None  # in GiB
    kv_cache_dir: str | None = None
    kv_cache_dir_bytes: int = 16 << 30
    enable_chunked_prefill: bool = True
    speculative_config: Mapping[str, Any] | None = None
    quantization: str | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    distributed_executor_backend: str = "mp"
    data_parallel_backend: str = "mp"
    device: str = "auto"
    backend: str = "auto"
    gpu_memory_utilization: float = 0.92
    enforce_eager: bool = False
    compilation_config: Mapping[str, Any] | None = None
    enable_lora: bool = False
    lora_modules: Sequence[str] = ()
    max_loras: int = 8
    max_lora_rank: int | None = None
    lora_target_modules: Sequence[str] = ()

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
            ("data_parallel_size", 1024),
            ("max_model_len", 2**30),
            ("max_num_seqs", 2**20),
            ("max_num_batched_tokens", 2**30),
            ("block_size", 4096),
            ("num_gpu_blocks_override", 2**30),
            ("kv_cache_memory_bytes", 2**50),
            ("max_loras", 1024),
            ("max_lora_rank", 4096),
        ):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), 1, most)
        checks.integer("long_prefill_token_threshold", self.long_prefill_token_threshold, 0, 2**30)
        checks.integer("request_memory_bytes", self.request_memory_bytes, 16 << 20, 2**50)
        checks.number("kv_offloading_size", self.kv_offloading_size or 0, 0, 2**20)
        checks.integer("kv_cache_dir_bytes", self.kv_cache_dir_bytes, 1 << 20, 2**60)
        if self.stores and not self.enable_prefix_caching:
            raise InvalidRequestError("kv_offloading_size and kv_cache_dir need prefix caching")
        checks.integer("max_logprobs", self.max_logprobs, -1)
        checks.integer("stream_interval", self.stream_interval, 0)
        checks.positive("gpu_memory_utilization", self.gpu_memory_utilization, 1)
        if self.distributed_executor_backend not in ("mp", "uni", "ray"):
            name = "distributed_executor_backend"
            raise checks.refuse(name, "mp or ray", self.distributed_executor_backend)
        if self.data_parallel_backend not in ("mp", "ray"):
            raise checks.refuse("data_parallel_backend", "mp or ray", self.data_parallel_backend)
        if self.distributed_executor_backend == "uni" and self.grid.ranks > 1:
            raise checks.refuse(
                "distributed_executor_backend", "mp or ray for a split model", "uni"
            )
        if self.dtype not in ("auto", *DTYPES):
            raise checks.refuse("dtype", f"one of auto, {', '.join(DTYPES)}", self.dtype)
        if self.kv_cache_dtype not in KV_CACHE_DTYPES:
            wanted = f"one of {', '.join(KV_CACHE_DTYPES)}"
            raise checks.refuse("kv_cache_dtype", wanted, self.kv_cache_dtype)
        if self.product_dtype not in PRODUCT_DTYPES:
            wanted = f"one of {', '.join(PRODUCT_DTYPES)}"
            raise checks.refuse("product_dtype", wanted, self.product_dtype)
        _ = self.speculation, self.graph_sizes, self.named_adapters  # reading them checks them
        _ = self.pooling, self.max_images, self.json_style
        if self.allowed_local_media_path and not Path(self.allowed_local_media_path).is_dir():
            raise checks.refuse(
                "allowed_local_media_path", "a folder", self.allowed_local_media_path
            )
        for domain in self.allowed_media_domains:
            if not re.fullmatch(r"[\w.:-]+", domain, re.ASCII):
                raise checks.refuse("allowed_media_domains", "hosts, such as example.com", domain)

    @property
    def max_images(self) -> int:
        """In a prompt. The limits of other media do no harm, since those are always refused."""
        limits = self.limit_mm_per_prompt or {}
        if unknown := limits.keys() - {"image", "video", "audio"}:
            raise checks.refuse("limit_mm_per_prompt", "for image, video or audio", min(unknown))
        limit = limits.get("image", MAX_IMAGES)
        count = limit.get("count", MAX_IMAGES) if isinstance(limit, Mapping) else limit
        return 0 if self.language_model_only else checks.integer("limit_mm_per_prompt", count, 0)

    @property
    def pooling(self) -> PoolingFlags:
        return PoolingFlags.read(self.runner, self.convert, self.task, self.pooler_config)

    @property
    def json_style(self) -> JsonStyle:
        return JsonStyle.read(self.structured_outputs_config or {})

    @property
    def grid(self) -> Grid:
        return Grid(self.tensor_parallel_size, self.pipeline_parallel_size)

    @property
    def adapter_slots(self) -> int:
        return self.max_loras if self.enable_lora or self.lora_modules else 0

    @property
    def named_adapters(self) -> dict[str, str]:
        """The path of each of `lora_modules`, by its name."""
        paths: dict[str, str] = {}
        for name, path in map(_name_and_path, self.lora_modules):
            if paths.setdefault(name, path) != path:
                raise InvalidRequestError(f"lora_modules gives the name {name} twice")
        return paths

    @property
    def stores(self) -> Stores | None:
        if not (self.kv_offloading_size or self.kv_cache_dir):
            return None
        return Stores(
            int((self.kv_offloading_size or 0) * 2**30),
            str(Path(self.kv_cache_dir).expanduser().absolute()) if self.kv_cache_dir else None,
            self.kv_cache_dir_bytes,
            self.grid.ranks * self.data_parallel_size,
        )

    @property
    def is_on_ray(self) -> bool:
        return "ray" in (self.distributed_executor_backend, self.data_parallel_backend)

    @property
    def seats(self) -> int:
        """The sequences that may run at once, on all replicas together."""
        return self.max_num_seqs * self.data_parallel_size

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


def _name_and_path(module: str) -> tuple[str, str]:
    name, _, path = module.partition("=")
    if module.lstrip().startswith("{"):
        try:
            fields = json.loads(module)
            name, path = fields["name"], fields["path"]
        except (ValueError, KeyError):
            name = ""
    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise checks.refuse("lora_modules", 'NAME=PATH, or JSON with "name" and "path"', module)
    return name, path
