"""The scheduler's settings, as they are derived at start-up."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass

from stanchion.types.cache import CacheShape
from stanchion.types.request import Request
from stanchion.types.speculation import Speculation

SHALLOW = 2048  # tokens of context, within which a row counts as one


@dataclass(frozen=True, slots=True)
class RowCosts:
    """What a row costs beyond a shallow one, in such rows."""

    per_token: float = 0.0  # of context past SHALLOW
    scoring: float = 0.0

    def of(self, position: int, is_scored: bool) -> float:
        return 1 + self.per_token * max(0, position - SHALLOW) + self.scoring * is_scored


EVEN_COSTS = RowCosts()


@dataclass(frozen=True, slots=True)
class DraftCosts:
    share: float = 0.0  # a pass of the draft, as a share of the target's over as many rows
    catching_up: float = 0.0  # for each row that it let pass, in the target's rows
    first_chance: float = 0.7  # that a guess is right, before any has been seen


FREE_DRAFTS = DraftCosts()


@dataclass(frozen=True, kw_only=True, slots=True)
class SchedulerConfig:
    cache: CacheShape
    vocab_size: int
    max_sequences: int
    step_tokens: int
    balance_rows: int
    row_costs: RowCosts = EVEN_COSTS
    steps_in_flight: int = 1
    runs_ahead: bool = False  # the worker takes relative spans and LateMasks
    # If it runs ahead but ends each step before it reads the next, the most rows that one may
    # wait behind. A worker that does not wait takes LAST_SAMPLED in any span.
    short_rows: int | None = None
    prefix_caching: bool = True
    chunking: bool = True
    chunk_tokens: int | None = None  # the most that one prompt takes of a step
    checkpoint_interval: int = 4096  # in tokens
    # A chat's next prompt often parts from this one just before its end, where the reply is opened.
    checkpoint_margin: int = 16
    mask_seconds: float = 0.05  # that a step may spend on constraints, by `clock`
    clock: Callable[[], float] = lambda: 0.0  # handed in, so that a simulation can keep its own
    wall_clock: Callable[[], float] = lambda: 0.0  # `clock` leaves out the wait for a worker
    masks_at_once: int = 1
    # Told of so many requests and their tokens, just before their constraints are asked in turn.
    prepare_masks: Callable[[list[tuple[Request, "array[int]"]]], None] = lambda asking: None
    adapter_slots: int = 1
    picture_tokens: int = 8192  # of encoded pictures that the worker keeps
    offloads: bool = False  # the worker keeps copies of pages, in host memory or on disk
    transfer_bytes: int = 64 << 20  # of pages restored between two steps
    speculation: Speculation | None = None
    draft_costs: DraftCosts = FREE_DRAFTS

    @property
    def is_serial(self) -> bool:
        return self.short_rows is not None
