"""Sizes the cache and the steps from the settings, the model and the device."""

import bisect
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import replace

from stanchion.backends import host
from stanchion.core.config import EVEN_COSTS, SHALLOW, RowCosts, SchedulerConfig
from stanchion.core.recovery import CANARY_PAGES
from stanchion.ops import costs
from stanchion.ops.trace import Model
from stanchion.text.grammar.masks import MaskThreads
from stanchion.types.cache import CacheGroup, CacheShape, common_stride
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError
from stanchion.types.worker import Device

log = logging.getLogger(__name__)

ALLOW_LONG = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"

SMALLEST_CHUNK = 128  # tokens that a window has room for, beyond its reach
TYPICAL_LENGTH = 8192
CHECKPOINTS = 2  # that a typical sequence leaves: at its prompt's end, and at its reply's
CACHED_SEQUENCES = 64  # whose checkpoints are worth room, however few the seats
# Of the memory. A context that nobody asked for cannot take it from windows and states, or it
# would leave them room for only one sequence.
CONCURRENCY_SHARE = 0.25
MOST_MASK_THREADS = 16


def wanted_length(config: EngineConfig, model_length: int) -> int:
    if config.max_model_len is not None and config.max_model_len > model_length:
        excess = (
            f"--max-model-len {config.max_model_len} is above the model's limit of {model_length}"
        )
        if os.environ.get(ALLOW_LONG, "").strip().lower() not in ("1", "true"):
            raise StartupError(f"{excess}; set {ALLOW_LONG}=1 to go past it")
        log.warning("%s, so long replies may be poor", excess)
    return config.max_model_len or model_length


def smallest_cache(groups: Sequence[CacheGroup], length: int, joined: int = 0) -> CacheShape:
    """For one sequence of this length, with a little room to compute its prompt in chunks.

    No chunk is smaller than a joined range, which is up to `joined` rows long.
    """
    stride = common_stride(groups)

    def pages(group: CacheGroup) -> int:
        chunk = CHECKPOINTS if group.is_recurrent else group.pages_for(SMALLEST_CHUNK)
        chunk = max(chunk, group.pages_for(joined))
        return min(group.pages_for(length), group.held_pages(length, stride) + chunk)

    return CacheShape(tuple(groups), tuple(map(pages, groups)), length)


def cache_bytes(cache: CacheShape) -> int:
    """The --kv-cache-memory-bytes that holds it, with the worker's and the canary's pages.

    The canary's first page is left out, so that a context of keys alone costs a round figure.
    """
    sizes = zip(cache.groups, cache.pages, strict=True)
    total = sum((n + group.spare_pages + CANARY_PAGES) * group.page_bytes for group, n in sizes)
    return total - CANARY_PAGES * cache.groups[0].page_bytes


def cache_tokens(cache: CacheShape) -> int:
    """What the first group holds, which is the one that reaches farthest."""
    return cache.pages[0] * cache.groups[0].page_size


def contexts_that_fit(cache: CacheShape) -> int:
    sizes = zip(cache.groups, cache.pages, strict=True)
    return min(n // group.held_pages(cache.max_length, cache.stride) for group, n in sizes)


def plan_cache(config: EngineConfig, length: int, device: Device) -> CacheShape:
    """Without --max-model-len, the context is cut to what fits."""
    groups = device.cache_groups
    spare = device.cache_bytes - CANARY_PAGES * groups[0].page_bytes
    budget = config.kv_cache_memory_bytes or spare

    def least(context: int) -> CacheShape:
        return smallest_cache(groups, context, device.longest_joined)

    def plan(context: int) -> CacheShape:
        return _divide(config, least(context), budget)

    def overflows(context: int) -> bool:
        return plan(context).pages[0] < least(context).pages[0]

    if not overflows(length):
        return plan(length)
    longest = bisect.bisect_left(range(1, length), True, key=overflows)
    shortfall = f"the cache has room for {longest} tokens, not for a context of {length}"
    if config.max_model_len is not None or longest < 2:
        needed = least(length)
        remedy = f"--kv-cache-memory-bytes to {cache_bytes(needed)}"
        if config.num_gpu_blocks_override is not None:
            remedy = f"--num-gpu-blocks-override to {needed.pages[0]}"
        raise StartupError(f"{shortfall}; lower --max-model-len, or raise {remedy}")
    log.warning("%s, so --max-model-len is %d", shortfall.capitalize(), longest)
    return plan(longest)


def _divide(config: EngineConfig, least: CacheShape, budget: int) -> CacheShape:
    """Gives each group pages for equally many typical sequences, and the first what is left."""
    groups, typical = least.groups, min(least.max_length, TYPICAL_LENGTH)

    def with_checkpoints(group: CacheGroup) -> int:
        checkpoints = CHECKPOINTS * group.pages_for(group.reach or 0)
        return min(group.pages_for(typical), group.held_pages(typical, least.stride) + checkpoints)

    shares = [with_checkpoints(group) for group in groups]
    first, *others = (n * group.page_bytes for group, n in zip(groups, shares, strict=True))
    room: float = budget - cache_bytes(least)
    if config.max_model_len is None and not config.num_gpu_blocks_override:
        room = max(room, budget * CONCURRENCY_SHARE)
    sequences = min(
        budget / (first + sum(others)),
        room / max(1, sum(others)),
        max(config.max_num_seqs, CACHED_SEQUENCES),
    )
    pages = [max(n, int(sequences * share)) for n, share in zip(least.pages, shares, strict=True)]
    left = budget - cache_bytes(replace(least, pages=(0, *pages[1:])))
    pages[0] = config.num_gpu_blocks_override or left // groups[0].page_bytes
    return replace(least, pages=tuple(pages))


def row_costs(model: Model, length: int) -> RowCosts:
    calls = model.trace.calls
    head = next(call.op.flops for call in reversed(calls) if call.op.flops)
    shallow, deep = (costs.flops(calls, at) - head for at in (SHALLOW, SHALLOW + length))
    return RowCosts((deep - shallow) / length / shallow, head / shallow)


def plan_steps(
    config: EngineConfig,
    cache: CacheShape,
    device: Device,
    vocab_size: int,
    steps_in_flight: int,
    rows: RowCosts = EVEN_COSTS,
) -> SchedulerConfig:
    # A token is sampled by the last stage, and the first would need it.
    runs_ahead = (device.is_asynchronous or device.short_rows > 0) and config.grid.stages == 1
    # Half the cores, so that masks made together take about as long as the slowest of them.
    threads = MaskThreads(min(MOST_MASK_THREADS, host.available_cores() // 2 or 1), vocab_size)
    return SchedulerConfig(
        cache=cache,
        vocab_size=vocab_size,
        max_sequences=config.max_num_seqs,
        step_tokens=config.max_num_batched_tokens or device.step_tokens,
        balance_rows=device.balance_rows,
        row_costs=rows,
        steps_in_flight=steps_in_flight + runs_ahead,
        runs_ahead=runs_ahead,
        short_rows=device.short_rows if runs_ahead and not device.is_asynchronous else None,
        prefix_caching=config.enable_prefix_caching,
        offloads=config.stores is not None,
        clock=threads.clock,
        wall_clock=time.monotonic,
        masks_at_once=threads.count,
        prepare_masks=threads.prepare,
        chunking=config.enable_chunked_prefill,
        chunk_tokens=config.long_prefill_token_threshold or None,
        adapter_slots=config.adapter_slots,
        speculation=config.speculation,
    )
