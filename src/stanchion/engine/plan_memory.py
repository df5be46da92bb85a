"""Foretells what the workers will report, from the programs that they will run."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from stanchion.backends import host
from stanchion.backends.slots import slot_values
from stanchion.checkpoint.config import stored_type
from stanchion.checkpoint.drafts import open_draft
from stanchion.checkpoint.formats.floats import UNQUANTISED
from stanchion.checkpoint.identity import open_model
from stanchion.checkpoint.matrices import FLOAT32, Format
from stanchion.checkpoint.precision import settle
from stanchion.checkpoint.quantise import format_at_load
from stanchion.checkpoint.sharing import MatrixSource, shared_matrices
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


class PlannedWeights:
    """Stands in for tensors that are not here: the config says how each module is stored."""

    def __init__(self, plan: LaunchPlan | DraftPlan) -> None:
        self._plan = plan
        self._floats = UNQUANTISED.get(stored_type(plan.values), UNQUANTISED["bfloat16"])

    def format(self, linear: Linear) -> Format:
        # Writers spare the modules that quantising at load spares: tables, heads and routers.
        is_spared = linear.min_bits > 4
        planned = None if is_spared else self._plan.method.planned(linear.whole.parts[0].name)
        stored = (planned or self._floats).format(linear.inputs)
        return format_at_load(linear, self._plan.bits_at_load) or stored

    def origin(self, linear: Linear) -> Hashable:
        return self._plan.repository.folder, linear, self.format(linear)


def forecast(plan: LaunchPlan, identity: Identity | None) -> Forecast:
    config, model = plan.config, plan.model
    weights: MatrixSource = PlannedWeights(plan)
    if identity is None:
        identity = Identity("", plan.values, (), "", "", model.overflows_float16)
    else:
        model, weights = open_model(identity, config.quantization)
    worker = settle(plan.worker_config(identity), plan.backend, plan.device)

    workers = [replace(worker, rank=Rank(config.grid, i)) for i in range(config.grid.ranks)]
    if plan.draft:
        draft, own = _open_draft(plan.draft, model, identity)
        size = plan.draft.choice.tensor_size
        shares = [DraftShare(model, draft, size, each.rank) for each in workers]
        devices = [_with_draft(s, own, weights, w) for s, w in zip(shares, workers, strict=True)]
    else:
        devices = [_alone(model, rank_program(model, w.rank).calls, weights, w) for w in workers]

    free = host.available_memory() // config.data_parallel_size  # for each replica
    free -= config.stores.memory_bytes if config.stores else 0
    free -= sum(device.weight_bytes for device in devices)
    spare = int(host.CACHE_SHARE * max(0, free)) // len(devices)
    devices = [replace(d, cache_bytes=spare, rank_bytes=(d.weight_bytes,)) for d in devices]
    return Forecast(model, worker, merge_devices(devices))


def _alone(model: Model, calls: list[Call], weights: MatrixSource, worker: WorkerConfig) -> Device:
    """The report of the rank that runs these calls, but for its room."""
    size = _weight_bytes(calls, weights, worker)
    if worker.backend != "native":  # which takes memory for an adapter only when it is loaded
        size += slot_values(calls, worker) * VALUE_BYTES[worker.dtype]
    if worker.rank.is_first_stage and (tower := build_tower(ModelConfig(worker.model.config))):
        size += _weight_bytes(tower.calls, weights, worker) + FLOAT32_BYTES * tower.positions.size
    groups = costs.cache_groups(model.trace.calls, calls, worker.block_size, worker.kv_cache_dtype)
    return Device(
        backend=worker.backend,
        description="",
        weight_bytes=size,
        cache_bytes=0,
        step_tokens=0,
        balance_rows=0,
        cache_groups=groups,
        longest_joined=model.longest_joined,
        kind=worker.device,
    )


def _with_draft(
    share: DraftShare, own: MatrixSource, theirs: MatrixSource, worker: WorkerConfig
) -> Device:
    calls = rank_program(share.target, worker.rank).calls
    device = _alone(share.target, calls, theirs, worker)
    size = _weight_bytes(share.calls, own, worker)
    lent = shared_matrices(share.calls, own, calls, theirs)
    shared = sum(_matrix_bytes(linear, own.format(linear), worker) for linear in lent)
    return replace(
        device,
        weight_bytes=device.weight_bytes + size - shared,
        draft_bytes=size,
        shared_bytes=shared,
        cache_groups=share.cache_groups(calls, worker.block_size, worker.kv_cache_dtype),
    )


def _open_draft(plan: DraftPlan, target: Model, identity: Identity) -> tuple[Model, MatrixSource]:
    if identity.files and plan.repository.has_weights:
        return open_draft(plan.identify(identity), identity, target)
    return plan.model, PlannedWeights(plan)


def _weight_bytes(calls: list[Call], weights: MatrixSource, worker: WorkerConfig) -> int:
    absorbed = {call.op.expand for call in calls if isinstance(call.op, LatentAttention)}
    # A tied head is the embedding's matrix.
    linears = {(linear.parts, linear.gated): linear for linear in costs.weights(calls, Linear)}
    values = sum(vector.size for vector in costs.weights(calls, Vector))
    values += sum(norm.width * (1 + norm.bias) for norm in costs.weights(calls, Norm))
    total = FLOAT32_BYTES * values
    for linear in linears.values():
        format = weights.format(linear)
        format = FLOAT32 if linear in absorbed and not format.is_float else format
        total += _matrix_bytes(linear, format, worker)
    return total


def _matrix_bytes(linear: Linear, format: Format, worker: WorkerConfig) -> int:
    row = format.row_bytes(linear.inputs)
    if format.is_float and worker.backend != "native":  # held in the activations' type
        row = linear.inputs * VALUE_BYTES[worker.dtype]
    elif format.is_float and worker.product_dtype == "int16":
        row = linear.inputs * VALUE_BYTES["int16"] + FLOAT32_BYTES  # and a scale
    return linear.stored_rows * (row + FLOAT32_BYTES * linear.bias)
