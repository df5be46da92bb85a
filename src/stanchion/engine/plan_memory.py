"""Foretells what the workers will report, from the programs that they will run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from stanchion.backends import host
from stanchion.backends.slots import slot_values
from stanchion.checkpoint.config import stored_type
from stanchion.checkpoint.drafts import open_draft
from stanchion.checkpoint.formats.floats import UNQUANTISED
from stanchion.checkpoint.identity import open_model
from stanchion.checkpoint.matrices import FLOAT32, Format
from stanchion.checkpoint.precision import settle
from stanchion.checkpoint.quantise import format_at_load
from stanchion.cluster.merge import merge_devices
from stanchion.engine.drafts import DraftPlan
from stanchion.engine.plan import LaunchPlan
from stanchion.models.config import ModelConfig
from stanchion.models.towers import build_tower
from stanchion.ops import Call, LatentAttention, Linear, Model, Norm, Vector, costs
from stanchion.parallel.drafts import DraftShare
from stanchion.parallel.program import rank_program
from stanchion.types.cache import VALUE_BYTES
from stanchion.types.worker import Device, Identity, Rank, WorkerConfig

FLOAT32_BYTES = 4


@dataclass(frozen=True, slots=True)
class Forecast:
    model: Model
    worker: WorkerConfig  # settled
    device: Device  # its cache_bytes are what this host could spare


def forecast(plan: LaunchPlan, identity: Identity | None) -> Forecast:
    """Without an identity, the config alone says how each module is stored."""
    config = plan.config
    model, format_of = plan.model, _planned_formats(plan)
    if identity is None:
        identity = Identity("", plan.values, (), "", "", model.overflows_float16)
    else:
        model, weights = open_model(identity, config.quantization)
        format_of = weights.format
    worker = settle(plan.worker_config(identity), plan.backend, plan.device)

    places = [Rank(config.grid, index) for index in range(config.grid.ranks)]
    groups = [partial(costs.cache_groups, model.trace.calls)] * len(places)
    drafts = [0] * len(places)
    if plan.draft:
        shares, drafts = _draft_shares(plan.draft, model, worker, places)
        model, groups = shares[0].target, [partial(share.cache_groups) for share in shares]
    ranks = [rank_program(model, rank).calls for rank in places]
    sizes = [_weight_bytes(c, format_of, worker) + d for c, d in zip(ranks, drafts, strict=True)]
    if worker.backend != "native":  # which takes memory for an adapter only when it is loaded
        slots = (slot_values(calls, worker) * VALUE_BYTES[worker.dtype] for calls in ranks)
        sizes = [size + own for size, own in zip(sizes, slots, strict=True)]
    if tower := build_tower(ModelConfig(identity.config)):
        own = _weight_bytes(tower.calls, format_of, worker) + FLOAT32_BYTES * tower.positions.size
        sizes = [size + own * Rank(config.grid, i).is_first_stage for i, size in enumerate(sizes)]
    free = host.available_memory() // config.data_parallel_size  # for each replica
    free -= config.stores.memory_bytes if config.stores else 0
    spare = int(host.CACHE_SHARE * max(0, free - sum(sizes))) // len(ranks)
    devices = [
        Device(
            backend=worker.backend,
            description="",
            weight_bytes=size,
            cache_bytes=spare,
            step_tokens=0,
            balance_rows=0,
            rank_bytes=(size,),
            cache_groups=groups_of(calls, config.block_size, worker.kv_cache_dtype),
            draft_bytes=draft,
            longest_joined=model.longest_joined,
            kind=plan.device,
        )
        for calls, size, draft, groups_of in zip(ranks, sizes, drafts, groups, strict=True)
    ]
    return Forecast(model, worker, merge_devices(devices))


def _draft_shares(
    plan: DraftPlan, target: Model, worker: WorkerConfig, ranks: list[Rank]
) -> tuple[list[DraftShare], list[int]]:
    """Each rank's, and the bytes of its weights."""
    draft, format_of = plan.model, _planned_formats(plan)
    if worker.model.files and plan.repository.has_weights:
        draft, weights = open_draft(plan.identify(worker.model), worker.model, target)
        format_of = weights.format
    shares = [DraftShare(target, draft, plan.choice.tensor_size, rank) for rank in ranks]
    calls = (share.program.calls if share.program else [] for share in shares)
    return shares, [_weight_bytes(own, format_of, worker) for own in calls]


def _planned_formats(plan: LaunchPlan | DraftPlan) -> Callable[[Linear], Format]:
    floats = UNQUANTISED.get(stored_type(plan.values), UNQUANTISED["bfloat16"])

    def format_of(linear: Linear) -> Format:
        # Writers spare the modules that quantising at load spares: tables, heads and routers.
        is_spared = linear.min_bits > 4
        planned = None if is_spared else plan.method.planned(linear.whole.parts[0].name)
        stored = (planned or floats).format(linear.inputs)
        return format_at_load(linear, plan.bits_at_load) or stored

    return format_of


def _weight_bytes(
    calls: list[Call], format_of: Callable[[Linear], Format], worker: WorkerConfig
) -> int:
    absorbed = {call.op.expand for call in calls if isinstance(call.op, LatentAttention)}
    # A tied head is the embedding's matrix.
    linears = {(linear.parts, linear.gated): linear for linear in costs.weights(calls, Linear)}
    values = sum(vector.size for vector in costs.weights(calls, Vector))
    values += sum(norm.width * (1 + norm.bias) for norm in costs.weights(calls, Norm))
    total = FLOAT32_BYTES * values
    for linear in linears.values():
        format = format_of(linear)
        format = FLOAT32 if linear in absorbed and not format.is_float else format
        row = format.row_bytes(linear.inputs)
        if format.is_float and worker.backend != "native":  # held in the activations' type
            row = linear.inputs * VALUE_BYTES[worker.dtype]
        elif format.is_float and worker.product_dtype == "int16":
            row = linear.inputs * VALUE_BYTES["int16"] + FLOAT32_BYTES  # and a scale
        total += linear.stored_rows * (row + FLOAT32_BYTES * linear.bias)
    return total
