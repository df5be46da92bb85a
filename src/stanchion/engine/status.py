"""The engine's state at one moment, as plain data."""

from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Self

from stanchion.core.offload import OffloadStats
from stanchion.core.stats import Stats
from stanchion.engine.replica import Replica


@dataclass(slots=True)
class Served:
    """Running totals of what callers were given. Two readings give rates."""

    prompt_tokens: int = 0  # that no cache held
    generated_tokens: int = 0


@dataclass(frozen=True, slots=True)
class ReplicaStatus:
    is_up: bool
    running: int
    waiting: int
    cache_usage: float  # from 0 to 1
    served: Served
    stats: Stats
    offload: OffloadStats

    @classmethod
    def of(cls, replica: Replica, served: Served) -> Self:
        scheduler = replica.scheduler
        return cls(
            replica.is_up,
            len(scheduler.running),
            len(scheduler.waiting),
            scheduler.cache.usage,
            copy(served),
            deepcopy(scheduler.stats),
            copy(scheduler.offload.stats),
        )


@dataclass(frozen=True, slots=True)
class Status:
    held_back: int  # choices of wide requests that no replica has yet
    replicas: list[ReplicaStatus]

    def waiting_on(self, replica: int, elsewhere: int) -> int:
        """Those with no replica yet are counted for the first, so that the sum is right."""
        return self.replicas[replica].waiting + (0 if replica else self.held_back + elsewhere)
