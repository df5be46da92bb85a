"""Sizes the cache and the steps from the settings, the model and the device."""

import logging
import os

from stanchion.types.config import CacheShape, Device, EngineConfig, SchedulerConfig
from stanchion.types.errors import StartupError

log = logging.getLogger(__name__)

ALLOW_LONG = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"


def wanted_length(config: EngineConfig, model_length: int) -> int:
    if config.max_model_len is not None and config.max_model_len > model_length:
        excess = (
            f"--max-model-len {config.max_model_len} is above the model's limit of {model_length}"
        )
        if os.environ.get(ALLOW_LONG, "").strip().lower() not in ("1", "true"):
            raise StartupError(f"{excess}; set {ALLOW_LONG}=1 to go past it")
        log.warning("%s, so long replies may be poor", excess)
    return config.max_model_len or model_length


def plan_cache(config: EngineConfig, length: int, device: Device) -> CacheShape:
    page_bytes = device.cache_bytes_per_token * config.block_size
    if config.num_gpu_blocks_override is not None:
        pages = config.num_gpu_blocks_override
    elif config.kv_cache_memory_bytes is not None:
        pages = config.kv_cache_memory_bytes // page_bytes
    else:
        pages = device.cache_bytes // page_bytes
    capacity = pages * config.block_size
    if capacity < length:
        shortfall = f"the cache has room for {capacity} tokens, not for a context of {length}"
        if config.max_model_len is not None or capacity < 2:
            raise StartupError(
                f"{shortfall}; lower --max-model-len, or raise --kv-cache-memory-bytes to "
                f"{-(-length // config.block_size) * page_bytes}"
            )
        log.warning("%s, so --max-model-len is %d", shortfall.capitalize(), capacity)
    return CacheShape(pages, config.block_size, min(length, capacity))


def plan_steps(
    config: EngineConfig, cache: CacheShape, device: Device, vocab_size: int, steps_in_flight: int
) -> SchedulerConfig:
    # A token is sampled by the last stage, and the first would need it.
    runs_ahead = device.runs_ahead and config.grid.stages == 1
    return SchedulerConfig(
        cache=cache,
        vocab_size=vocab_size,
        max_sequences=config.max_num_seqs,
        step_tokens=config.max_num_batched_tokens or device.step_tokens,
        balance_rows=device.balance_rows,
        steps_in_flight=steps_in_flight + runs_ahead,
        runs_ahead=runs_ahead,
        prefix_caching=config.enable_prefix_caching,
        chunking=config.enable_chunked_prefill,
        speculation=config.speculation,
    )
