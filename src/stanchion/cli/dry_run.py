"""`stanchion serve --dry-run`: what becomes of each flag, and the memory plan."""

from collections.abc import Iterable, Iterator

from stanchion.backends import host
from stanchion.checkpoint.identity import identify
from stanchion.cli.settings import Settings
from stanchion.core.cache import CacheManager
from stanchion.engine import sizing
from stanchion.engine.launch import FEW_SEATS
from stanchion.engine.plan import LaunchPlan
from stanchion.engine.plan_memory import Forecast, forecast
from stanchion.engine.stores import foresee_stores
from stanchion.models.config import ModelConfig
from stanchion.models.pooling import PoolingModel
from stanchion.models.towers import build_tower
from stanchion.ops import costs
from stanchion.types.errors import StartupError
from stanchion.types.worker import Identity

Rows = Iterator[tuple[str, str]]


def describe(settings: Settings) -> str:
    """Raises StartupError where a real start would, as far as the files that are here can tell."""
    if not (settings.server.uds or 0 <= settings.server.port < 2**16):
        raise StartupError(f"--port must be from 0 to 65535, got {settings.server.port}")
    plan = LaunchPlan(settings.engine, settings.parsers)
    repository = plan.repository
    repository.check_shards()
    if plan.draft:
        plan.draft.repository.check_shards()
    identity = identify(repository.folder, plan.values) if repository.has_weights else None
    future = forecast(plan, identity)
    sections: dict[str, Iterable[tuple[str, str]]] = {
        "Flags": settings.flag_table(),
        "Model": _model(plan, identity, future),
        "Memory plan": _memory(plan, future),
    }
    # No refusal, since the plan may be for another machine.
    if problems := list(foresee_stores(settings.engine)):
        sections["A start on this host would fail"] = [("offloading", text) for text in problems]
    return "\n\n".join(f"{title}\n{_table(list(rows))}" for title, rows in sections.items())


def _table(rows: list[tuple[str, str]]) -> str:
    width = min(44, max(len(name) for name, _ in rows))
    return "\n".join(f"  {name:{width}}  {text}" for name, text in rows)


def _model(plan: LaunchPlan, identity: Identity | None, future: Forecast) -> Rows:
    config, repository, worker = plan.config, plan.repository, future.worker
    yield "parameters", f"{costs.parameters(future.model.trace.calls):,}"
    if isinstance(plan.model, PoolingModel):
        yield "pooling", plan.model.summary
    if tower := build_tower(ModelConfig(worker.model.config)):
        parameters = costs.parameters(tower.calls) + tower.positions.size
        yield "vision tower", f"{parameters:,} more; up to {tower.max_tokens:,} tokens a picture"
    if plan.draft:
        yield "draft", plan.draft.summary
    yield "quantisation", plan.method.name or config.quantization or "none"
    yield "back end", f"{worker.backend}, on --device {worker.device}"
    yield "types", f"--dtype {worker.dtype}, and a cache in {worker.kv_cache_dtype}"
    if worker.backend == "native":
        yield "products", f"--product-dtype {worker.product_dtype}"
    yield "tensors", "checked" if identity else "not here, so sizes follow from the config"
    if identity and identity.towers:
        yield "skipped", ", ".join(identity.towers)
    # A folder that holds little but a config can still be planned for.
    is_sketch = not (identity or repository.commit or config.tokenizer)
    if is_sketch and not (repository.folder / "tokenizer.json").exists():
        yield "tokenizer", "not here"
    else:
        _ = plan.text
        yield "tokenizer", "checked, with the chat template"


def _memory(plan: LaunchPlan, future: Forecast) -> Rows:
    config, device = plan.config, future.device
    if config.data_parallel_size > 1:
        yield "replicas", f"{config.data_parallel_size}, each with the weights and the cache below"
    yield "weights", f"about {_bytes(device.weight_bytes)}"
    if plan.draft:
        own = _bytes(device.draft_bytes - device.shared_bytes)
        yield "the draft's", f"{own} of them; its cache is in the pages below"
        yield "a guess", f"costs about {plan.draft.costs(device).share:.0%} of the target's pass"
    whose = " on each rank" if config.grid.ranks > 1 else ""
    if whose:
        least, most = min(device.rank_bytes), max(device.rank_bytes)
        yield f"{config.grid.ranks} ranks", f"from {_bytes(least)} to {_bytes(most)} of them each"
    groups = device.cache_groups
    context = _bytes(sizing.cache_bytes(sizing.smallest_cache(groups, plan.length)))
    token_bytes = sum(g.page_bytes // g.page_size for g in groups if g.reach is None)
    growth = f"growing by {token_bytes:,} bytes a token{whose}"
    yield "one context", f"{context} for {plan.length:,} tokens, {growth}"

    is_sized = config.kv_cache_memory_bytes or config.num_gpu_blocks_override
    if not is_sized and device.kind != "cpu":
        share = f"{config.gpu_memory_utilization:.0%} of the device's memory"
        yield "cache", f"what the weights leave of {share}"
        return
    if not is_sized and config.is_on_ray:
        yield "cache", "sized from the free memory of the nodes that Ray picks"
        return
    free = host.available_memory()
    yield "host memory", f"{_bytes(free)} free"
    if not is_sized and not device.cache_bytes:
        yield "cache", "none: the weights do not fit in this host"
        return
    cache = sizing.plan_cache(config, plan.length, device)
    size, tokens = _bytes(sizing.cache_bytes(cache)), sizing.cache_tokens(cache)
    yield "cache", f"{size}{whose}: {tokens:,} tokens"
    fit = sizing.contexts_that_fit(cache)
    yield "context", f"{cache.max_length:,} tokens; the cache holds {fit:,} of that length"
    seats = CacheManager(sizing.plan_steps(config, cache, device, plan.model.vocab_size, 1)).seats
    if seats < config.max_num_seqs:
        yield "sequences at once", f"{seats:,}: {FEW_SEATS}"


def _bytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
