"""Wires the parts into a running engine, for both `LLM` and the command line."""

import asyncio
import importlib.util
import logging
from dataclasses import replace

from stanchion import hub
from stanchion.cluster.group import WorkerGroup
from stanchion.cluster.process import WorkerProcess
from stanchion.cluster.ray import RayWorkers
from stanchion.engine import sizing, supervisor
from stanchion.engine.engine import Engine
from stanchion.engine.model import ModelText
from stanchion.folder import read_json
from stanchion.models import build_model
from stanchion.types.config import EngineConfig, WorkerConfig
from stanchion.types.errors import StartupError, WorkerLostError

log = logging.getLogger(__name__)


async def launch(config: EngineConfig, workers: WorkerGroup | None = None) -> Engine:
    """Returns once the model has computed a token. Raises StartupError."""
    workers = workers or _worker_group(config)
    try:
        return await _launch(config, workers)
    except BaseException as error:
        await workers.stop()
        if isinstance(error, WorkerLostError):
            raise StartupError(f"the model did not start: {error}") from None
        raise


def _worker_group(config: EngineConfig) -> WorkerGroup:
    if config.grid.ranks > 1:
        _require("torch", "a tensor or pipeline parallel size above 1")
    if config.distributed_executor_backend != "ray":
        return WorkerProcess(grid=config.grid)
    _require("ray", "--distributed-executor-backend ray")
    return RayWorkers(config.grid)


def _require(package: str, feature: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise StartupError(f"{feature} needs {package}: pip install 'stanchion[distributed]'")


async def _launch(config: EngineConfig, workers: WorkerGroup) -> Engine:
    cache_dir = config.download_dir
    folder = await asyncio.to_thread(hub.model_folder, config.model, config.revision, cache_dir)
    values = read_json(folder / "config.json")
    model = build_model(values)
    if "dual_chunk_attention_config" in values:
        log.info("Dual Chunk Attention is on, and dense: any sparse attention config is ignored")
    length = sizing.wanted_length(config, model.max_length)

    def load_text() -> ModelText:
        tokenizer = folder
        if config.tokenizer or config.tokenizer_revision:
            name = config.tokenizer or config.model
            tokenizer = hub.tokenizer_folder(name, config.tokenizer_revision, cache_dir)
        return ModelText.load(config, folder, tokenizer)

    worker_config = WorkerConfig(
        folder=str(folder),
        dtype=config.dtype,
        threads=config.threads,
        quantization=config.quantization,
        backend=config.backend,
        device=config.device,
        memory_share=config.gpu_memory_utilization,
        graph_sizes=config.graph_sizes,
    )
    try:
        async with asyncio.TaskGroup() as tasks:
            loading = tasks.create_task(supervisor.load(workers, worker_config))
            reading = tasks.create_task(asyncio.to_thread(load_text))
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    device = loading.result()
    # A restart must not fall back on another back end, which would give other bits.
    worker_config = replace(worker_config, backend=device.backend, device=device.kind)
    cache = sizing.plan_cache(config, length, device)
    steps = sizing.plan_steps(config, cache, device, model.vocab_size, workers.steps_in_flight)
    engine = Engine(config, reading.result(), workers, worker_config, device, steps)
    await engine.start()
    log.info(
        "Loaded %s on the %s back end (%s): %.0f MB of weights, a context of %d tokens, "
        "a cache of %d tokens, %d tokens a step",
        config.model,
        device.backend,
        device.description,
        device.weight_bytes / 1e6,
        cache.max_length,
        cache.pages * cache.page_size,
        steps.step_tokens,
    )
    if config.grid.ranks > 1:
        log.info(
            "Split with a tensor size of %d and %d stages; the ranks hold %s MB",
            config.grid.tensor_size,
            config.grid.stages,
            ", ".join(f"{size / 1e6:.1f}" for size in device.rank_bytes),
        )
    return engine
