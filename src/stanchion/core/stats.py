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
    drafts: int = 0
    draft_tokens: int = 0
    accepted_by_position: Counter[int] = field(default_factory=Counter)
    contained_faults: int = 0
    worker_restarts: int = 0

    @property
    def accepted_tokens(self) -> int:
        return self.accepted_by_position.total()
