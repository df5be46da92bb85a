"""Running totals that the metrics report."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(slots=True)
class Stats:
    steps: int = 0
    computed_tokens: int = 0
    prefill_chunks: int = 0  # spans that stopped short of their sequence's last known token
    prefix_queries: int = 0  # tokens
    prefix_hits: int = 0  # tokens
    preemptions: int = 0
    rows_run_ahead: int = 0  # scheduled before their token was known
    void_rows: int = 0  # of those, the ones to repeat because their masks were not made in time
    drafts: int = 0
    draft_tokens: int = 0
    accepted_by_position: Counter[int] = field(default_factory=Counter)
    contained_faults: int = 0
    worker_restarts: int = 0
    streams_moved: int = 0  # to another replica

    @property
    def accepted_tokens(self) -> int:
        return self.accepted_by_position.total()

    def count_drafts(self, drafts: list[int], sampled: list[int]) -> None:
        if drafts:
            self.drafts += 1
            self.draft_tokens += len(drafts)
            pairs = enumerate(zip(drafts, sampled, strict=False))
            self.accepted_by_position.update(index for index, (a, b) in pairs if a == b)
