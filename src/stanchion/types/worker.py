"""A worker's place among the ranks, its settings, and its report on its device."""

from dataclasses import dataclass
from typing import Any

from stanchion.types.cache import CacheGroup
from stanchion.types.speculation import DraftChoice
from stanchion.types.transfer import Stores


@dataclass(frozen=True, slots=True)
class Grid:
    """How a model is split. Ranks are numbered stage by stage."""

    tensor_size: int = 1
    stages: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor_size * self.stages


UNSPLIT = Grid()


@dataclass(frozen=True, slots=True)
class Rank:
    """One worker's place in a grid, and on its host. The defaults describe a lone worker."""

    grid: Grid = UNSPLIT
    index: int = 0
    device_index: int = 0  # among the accelerators that its process sees
    host_ranks: int = 1  # that share its host's cores and memory, itself included
    host_index: int = 0  # among those
    meeting_point: tuple[str, int] = ("", 0)  # the address at which rank 0 listens
    listener: int | None = None  # in rank 0, the descriptor of that socket

    @property
    def stage(self) -> int:
        return self.index // self.grid.tensor_size

    @property
    def shard(self) -> int:
        """Its place in its stage's tensor group."""
        return self.index % self.grid.tensor_size

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.grid.stages - 1


@dataclass(frozen=True, slots=True)
class WeightFile:
    name: str  # within the model's folder
    sample: str  # a hash of its size, and of pieces from all over it
    modified: int  # in nanoseconds


@dataclass(frozen=True, slots=True)
class Identity:
    """One model, as the engine found it. A worker that finds other files refuses to load."""

    folder: str
    config: dict[str, Any]  # flat, as `build_model` takes it
    files: tuple[WeightFile, ...]
    host: str  # on which the files had those times
    digest: str  # of the weights and the config, and of nothing that Stanchion chooses
    overflows_float16: bool = False
    towers: tuple[str, ...] = ()  # in the files, but not loaded


@dataclass(frozen=True, slots=True)
class Draft:
    choice: DraftChoice
    model: Identity  # the target's own, if its checkpoint holds the draft


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    """What a worker needs to load. It holds no scheduling flag.

    A back end is given one that `checkpoint.precision.settle` has left no "auto" in.
    """

    model: Identity
    dtype: str  # "auto", or a key of DTYPES
    threads: int | None
    quantization: str | None = None
    backend: str = "auto"
    device: str = "auto"
    memory_share: float = 0.92  # of an accelerator's memory
    graph_sizes: tuple[int, ...] | None = None  # to capture; None lets the back end choose
    block_size: int = 16
    kv_cache_dtype: str = "auto"  # once settled: fp8, int16, or the same as dtype
    product_dtype: str = "int16"
    adapter_slots: int = 0
    max_adapter_rank: int = 16
    adapter_targets: tuple[str, ...] = ()  # those of COSTLY_TARGETS to make slots for
    stores: Stores | None = None
    draft: Draft | None = None
    rank: Rank = Rank()


@dataclass(frozen=True, slots=True)
class Device:
    """What a worker reports once its weights are loaded."""

    backend: str
    description: str
    weight_bytes: int
    cache_bytes: int  # that it can spare for the cache
    step_tokens: int  # in a step short enough not to stall a stream
    balance_rows: int  # at which arithmetic takes as long as reading the weights
    rank_bytes: tuple[int, ...] = ()  # weight_bytes, rank by rank
    draft_bytes: int = 0  # of weight_bytes
    shared_bytes: int = 0  # of draft_bytes, which are the target's too
    cache_groups: tuple[CacheGroup, ...] = ()
    longest_joined: int = 0  # the model's
    kind: str = "cpu"  # as --device names it
    is_asynchronous: bool = False  # it queues steps without waiting, and fills in placeholders
    short_rows: int = 0  # if not, it is still sent a step behind one of at most so many rows
    fixes_slots: bool = False  # it makes the adapters' at the start, and can add none
