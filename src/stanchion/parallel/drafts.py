"""Where a draft runs: beside the last stage, which has the tokens and states that it reads."""

from collections.abc import Sequence
from dataclasses import replace

from stanchion.models.heads import DraftHead
from stanchion.ops import Call, Model, Program, costs
from stanchion.parallel.peers import Peers
from stanchion.parallel.program import ALONE, rank_program
from stanchion.types.cache import CacheGroup
from stanchion.types.worker import Grid, Rank


class DraftShare:
    """One rank's part in a draft that is split over the last `tensor_size` ranks."""

    def __init__(
        self, target: Model, draft: Model, tensor_size: int, rank: Rank, peers: Peers = ALONE
    ) -> None:
        self.model = draft
        self.target: Model = draft.target if isinstance(draft, DraftHead) else target  # to run
        shard = rank.index - (rank.grid.ranks - tensor_size)
        self.rank = replace(rank, grid=Grid(tensor_size), index=max(0, shard))
        self.program: Program | None = None
        if shard >= 0:
            program = rank_program(draft, self.rank, peers)
            self.program = replace(program, max_length=target.max_length)

    @property
    def calls(self) -> list[Call]:
        return self.program.calls if self.program else []

    def cache_groups(
        self, held: Sequence[Call], block_size: int, cache_type: str
    ) -> tuple[CacheGroup, ...]:
        """The draft's caches lie in the same pages as those that the target's `held` calls keep."""
        both = self.target.trace.calls + self.model.trace.calls
        theirs, own = (
            costs.cache_groups(both, calls, block_size, cache_type) for calls in (held, self.calls)
        )
        pairs = zip(theirs, own, strict=True)
        return tuple(replace(a, page_bytes=a.page_bytes + b.page_bytes) for a, b in pairs)


def can_lag(draft: Model, ranks: int) -> bool:
    """Whether it can let steps pass and catch up later. States and windows do not last so long.

    Ranks must run the same passes, and each would have its own pace and its own restored pages.
    """
    keeps_all = all(cache.reach is None for cache in costs.caches(draft.trace.calls))
    return keeps_all and ranks == 1 and not isinstance(draft, DraftHead)
