"""`stanchion serve --dry-run`: what becomes of each flag, and the memory plan."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from stanchion import hub
from stanchion.cli.settings import Settings
from stanchion.engine import sizing
from stanchion.folder import read_json
from stanchion.models import build_model
from stanchion.ops import host
from stanchion.ops.census import Census
from stanchion.types.config import DTYPES, Device, EngineConfig

FOUR_BIT_NAMES = ("int4", "awq", "gptq")


def describe(settings: Settings) -> str:
    """Raises StartupError where a real start would, as far as the small files can tell."""
    fates = [
        (fate.given, f"no effect: {fate.outcome}" if fate.is_ignored else fate.outcome)
        for fate in settings.fates
        if fate.given != "--dry-run"
    ]
    return f"Flags\n{_table(fates)}\n\nMemory plan\n{_table(list(_plan(settings.engine)))}"


def _table(rows: list[tuple[str, str]]) -> str:
    width = min(44, max(len(name) for name, _ in rows))
    return "\n".join(f"  {name:{width}}  {text}" for name, text in rows)


def _plan(config: EngineConfig) -> Iterator[tuple[str, str]]:
    folder = hub.tokenizer_folder(config.model, config.revision, config.download_dir)
    values = read_json(folder / "config.json")
    model = build_model(values)
    census = Census(model)
    parameters = sum(map(math.prod, census.tensors().values()))
    weight_bytes = parameters * _weight_bits(config, values) // 8
    value_bytes = 4 if DTYPES[config.dtype] == "float32" else 2
    token_bytes = census.cache_values_per_token * value_bytes
    length = sizing.wanted_length(config, model.max_length)
    yield "weights", f"about {_bytes(weight_bytes)}, for {parameters:,} parameters"
    yield "one context", f"{_bytes(length * token_bytes)}: {token_bytes:,} bytes a token"

    is_sized = config.kv_cache_memory_bytes or config.num_gpu_blocks_override
    if not is_sized and (config.device in ("cuda", "npu") or config.backend == "triton"):
        share = f"{config.gpu_memory_utilization:.0%} of the device's memory"
        yield "cache", f"what the weights leave of {share}"
        return
    free = host.available_memory()
    yield "host memory", f"{_bytes(free)} free"
    spare = int(host.CACHE_SHARE * max(0, free - weight_bytes))
    device = Device(
        backend=config.backend,
        description="",
        weight_bytes=weight_bytes,
        cache_bytes_per_token=token_bytes,
        cache_bytes=spare,
        step_tokens=0,
        balance_rows=0,
    )
    cache = sizing.plan_cache(config, length, device)
    tokens = cache.pages * cache.page_size
    where = "" if is_sized else ", if the model runs on the CPU"
    yield "cache", f"{_bytes(tokens * token_bytes)}: {tokens:,} tokens{where}"
    yield "context", f"{cache.max_length:,} tokens; {tokens // cache.max_length:,} full ones fit"


def _weight_bits(config: EngineConfig, values: Mapping[str, Any]) -> int:
    stored = values.get("quantization_config")
    if isinstance(stored, dict):
        return 4 if stored.get("bits") == 4 else 8
    if config.quantization:
        return 4 if config.quantization.startswith(FOUR_BIT_NAMES) else 8
    return 32 if values.get("dtype", values.get("torch_dtype")) == "float32" else 16


def _bytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
