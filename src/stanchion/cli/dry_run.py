"""`stanchion serve --dry-run`: what becomes of each flag, and the memory plan."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stanchion import hub
from stanchion.cli.settings import Settings
from stanchion.engine import sizing
from stanchion.folder import read_json
from stanchion.models import build_model
from stanchion.ops import host
from stanchion.ops.census import Census
from stanchion.ops.protocol import Attention, Model, Part
from stanchion.types.config import DTYPES, Device, EngineConfig, Grid
from stanchion.worker.checkpoint import Checkpoint
from stanchion.worker.layouts import recognise
from stanchion.worker.loading import bits_to_quantise

ANY_PART = Part("", 1, range(1))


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
    model, grid = build_model(values), config.grid
    census = SplitCensus(model, grid)
    parameters = census.parameters()
    weight_bytes = parameters * _weight_bits(config, folder, values) // 8
    value_bytes = 4 if DTYPES[config.dtype] == "float32" else 2
    token_bytes = census.cache_values_per_token * value_bytes
    length = sizing.wanted_length(config, model.max_length)
    yield "weights", f"about {_bytes(weight_bytes)}, for {parameters:,} parameters"
    whose = " on each rank" if grid.ranks > 1 else ""
    if whose:
        each = _bytes(weight_bytes // grid.ranks)
        yield f"{grid.ranks} ranks", f"about {each} of weights each, if the model splits evenly"
    yield "one context", f"{_bytes(length * token_bytes)}: {token_bytes:,} bytes a token{whose}"

    is_sized = config.kv_cache_memory_bytes or config.num_gpu_blocks_override
    if not is_sized and (config.device in ("cuda", "npu") or config.backend == "triton"):
        share = f"{config.gpu_memory_utilization:.0%} of the device's memory"
        yield "cache", f"what the weights leave of {share}"
        return
    if not is_sized and config.distributed_executor_backend == "ray":
        yield "cache", "sized from the free memory of the nodes that Ray picks"
        return
    free = host.available_memory()
    yield "host memory", f"{_bytes(free)} free"
    spare = int(host.CACHE_SHARE * max(0, free - weight_bytes)) // grid.ranks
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
    yield "cache", f"{_bytes(tokens * token_bytes)}{whose}: {tokens:,} tokens{where}"
    yield "context", f"{cache.max_length:,} tokens; {tokens // cache.max_length:,} full ones fit"


class SplitCensus(Census):
    """Counts the cache of one rank, which holds whole KV heads, and all of a latent."""

    def __init__(self, model: Model, grid: Grid) -> None:
        self._ways = grid.tensor_size
        super().__init__(model)
        layers = math.ceil(model.layer_count / grid.stages)
        self.cache_values_per_token = self.cache_values_per_token * layers // model.layer_count

    def attend(self, qkv: int, attention: Attention) -> int:
        elsewhere = attention.kv_heads - math.ceil(attention.kv_heads / self._ways)
        self.cache_values_per_token -= 2 * elsewhere * attention.head_size
        return super().attend(qkv, attention)


class Unread(Checkpoint):
    """Holds no tensor: a folder's small files are enough to tell its layout."""

    def __init__(self) -> None:
        self._entries = {}


def _weight_bits(config: EngineConfig, folder: Path, values: dict[str, Any]) -> int:
    layout = recognise(folder, values, Unread())
    if bits := bits_to_quantise(config.quantization, layout.method):
        return bits
    if layout.method is not None:
        return 4 if layout.format(ANY_PART, 1).kind == "int4" else 8
    return 32 if values.get("dtype", values.get("torch_dtype")) == "float32" else 16


def _bytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
