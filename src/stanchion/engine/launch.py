"""Wires the parts into a running engine, for both `LLM` and the command line."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from stanchion.checkpoint.identity import identify
from stanchion.checkpoint.precision import settle
from stanchion.cluster.group import Place, WorkerGroup
from stanchion.cluster.merge import disagreement
from stanchion.cluster.process import WorkerProcess
from stanchion.cluster.ray import RayWorkers
from stanchion.core.drafts import draft_can_pay
from stanchion.engine import sizing, supervisor
from stanchion.engine.engine import Engine
from stanchion.engine.model import ModelText
from stanchion.engine.plan import NO_PARSERS, LaunchPlan
from stanchion.engine.plan_memory import forecast
from stanchion.engine.stores import check_stores
from stanchion.types.config import EngineConfig, Parsers
from stanchion.types.errors import StartupError, WorkerLostError
from stanchion.types.worker import Device, Identity, WorkerConfig

log = logging.getLogger(__name__)

FEW_SEATS = "recurrent states fill their pool; lower --max-model-len, or enlarge the cache"

Resolved = tuple[LaunchPlan, Identity]


async def launch(
    config: EngineConfig,
    workers: Sequence[WorkerGroup] = (),
    find: Callable[[], Resolved] | None = None,
) -> Engine:
    """Returns once the model has computed a token. Raises StartupError.

    `workers` has a group for each replica.
    `find` stands in for `resolve`, for a caller that has more to check or has resolved already.
    """
    workers = workers or _worker_groups(config)
    try:
        return await _launch(config, workers, find or partial(resolve, config))
    except BaseException as error:
        await supervisor.together(group.stop() for group in workers)
        if isinstance(error, WorkerLostError):
            raise StartupError(f"the model did not start: {error}") from None
        raise


def _worker_groups(config: EngineConfig) -> list[WorkerGroup]:
    places = Place.every(config.grid, config.data_parallel_size)
    return [RayWorkers(at) if config.is_on_ray else WorkerProcess(place=at) for at in places]


def resolve(config: EngineConfig, parsers: Parsers = NO_PARSERS) -> Resolved:
    """Fetches what is missing, the weights last."""
    plan = LaunchPlan(config, parsers)
    check_stores(config)
    if not plan.repository.has_weights:
        # A start would find these faults anyway, but only after fetching gigabytes.
        _ = plan.text
        if config.kv_cache_memory_bytes or config.num_gpu_blocks_override:
            sizing.plan_cache(config, plan.length, forecast(plan, None).device)
        plan.repository.fetch_weights()
    if plan.draft and not plan.draft.repository.has_weights:
        _ = plan.text
        plan.draft.repository.fetch_weights()
    return plan, identify(plan.repository.folder, plan.values)


def _log_omissions(plan: LaunchPlan, identity: Identity) -> None:
    if identity.towers and plan.config.max_images:
        log.info(
            "These parts of the model are not supported, and so not loaded: %s",
            ", ".join(identity.towers),
        )
    if "dual_chunk_attention_config" in plan.values:
        log.info("Dual Chunk Attention is on, and dense: any sparse attention config is ignored")


async def _load_all(workers: Sequence[WorkerGroup], config: WorkerConfig) -> Device:
    devices = await supervisor.together(supervisor.load(group, config) for group in workers)
    if problem := disagreement("replicas", devices):
        raise StartupError(problem)
    # Any replica must be able to take any stream, so all are sized for the smallest.
    cache_bytes = min(device.cache_bytes for device in devices)
    return replace(devices[0], cache_bytes=cache_bytes)


async def _launch(
    config: EngineConfig, workers: Sequence[WorkerGroup], find: Callable[[], Resolved]
) -> Engine:
    plan, identity = await asyncio.to_thread(find)
    _log_omissions(plan, identity)
    worker_config, model, length = plan.worker_config(identity), plan.model, plan.length
    if plan.draft:
        draft = await asyncio.to_thread(plan.draft.identify, identity)
        worker_config = replace(worker_config, draft=draft)
    device, text = await supervisor.together(
        [_load_all(workers, worker_config), asyncio.to_thread(lambda: plan.text)]
    )
    assert isinstance(device, Device) and isinstance(text, ModelText)
    # A restart must not fall back on another back end, which would give other bits.
    worker_config = settle(worker_config, device.backend, device.kind)
    cache = sizing.plan_cache(config, length, device)
    rows = sizing.row_costs(model, cache.max_length)
    steps = sizing.plan_steps(
        config, cache, device, model.vocab_size, workers[0].steps_in_flight, rows
    )
    if plan.draft:
        steps = replace(steps, draft_costs=plan.draft.costs(device))
        if not draft_can_pay(steps):
            log.warning(
                "The draft will never guess: its pass costs about %.0f%% of the target's, too "
                "much to repay with an assumed %.0f%% of guesses right. Leave it out, since it "
                "takes memory, and may have to compute every row",
                100 * steps.draft_costs.share,
                100 * steps.draft_costs.first_chance,
            )
    if model.emits and model.longest_joined:  # a joined prompt can never be resumed
        steps = replace(steps, prefix_caching=False)
    plan.adapters.has_fixed_slots = device.fixes_slots
    engine = Engine(config, text, plan.adapters, workers, worker_config, device, steps)
    await engine.start()
    log.info(
        "Loaded %s on the %s back end (%s): %.0f MB of weights, a context of %d tokens, "
        "a cache of %d tokens, %d tokens a step",
        config.model,
        device.backend,
        device.description,
        device.weight_bytes / 1e6,
        cache.max_length,
        sizing.cache_tokens(cache),
        steps.step_tokens,
    )
    if (seats := engine.fleet.replicas[0].scheduler.cache.seats) < config.max_num_seqs:
        log.info("Only %d sequences can run at once, since %s", seats, FEW_SEATS)
    if config.grid.ranks > 1:
        log.info(
            "Split with a tensor size of %d and %d stages; the ranks hold %s MB",
            config.grid.tensor_size,
            config.grid.stages,
            ", ".join(f"{size / 1e6:.1f}" for size in device.rank_bytes),
        )
    if len(workers) > 1:
        log.info("There are %d replicas, each with those weights and that cache", len(workers))
    return engine
