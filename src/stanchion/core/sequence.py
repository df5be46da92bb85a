"""A request's progress: the tokens that are known, against those that are computed."""

import bisect
from array import array
from collections import abc
from dataclasses import dataclass, field
from functools import cached_property

from stanchion.core.constraints import BY_COUNT
from stanchion.core.drafts import DraftRecord
from stanchion.core.keys import next_key, root_key
from stanchion.core.slots import Slot
from stanchion.core.tables import PageTable
from stanchion.types.errors import RequestError
from stanchion.types.moves import Moves
from stanchion.types.pictures import Placement
from stanchion.types.request import FinishReason, Request
from stanchion.types.step import NO_SEAT, Context, Draw, Drawn, Span


@dataclass(eq=False, slots=True)
class Client:
    """Whoever sends requests. Seats are shared between clients, and then between their flows."""

    name: object
    flows: "dict[tuple[object, int], Flow]" = field(default_factory=dict)  # by owner and priority
    queue: "list[Flow]" = field(default_factory=list)  # those with a sequence waiting, in order
    running: "set[Sequence]" = field(default_factory=set)
    last_mask: int = 0  # the turn at which it had one made


@dataclass(eq=False, slots=True)
class Flow:
    """The choices of all the prompts of one request. A step's rows are shared between flows."""

    client: Client
    owner: object
    priority: int
    turn: int  # its place in the queue
    unfinished: int = 0
    waiting: "list[Sequence]" = field(default_factory=list)  # by arrival
    running: "set[Sequence]" = field(default_factory=set)
    asked: float = 0  # prompt rows, in all
    earned: float = 0  # those that an even split of each step would have given it
    last_mask: int = 0


class Sequence:
    def __init__(self, request: Request, flow: Flow, arrival: int, stride: int) -> None:
        self.request, self.flow, self.arrival = request, flow, arrival
        prompt = request.prompt
        # Choices share their prompt until they add to it.
        self.tokens: array[int] = prompt if isinstance(prompt, array) else array("i", prompt)
        # The first position whose logits are still wanted. No cache hit may reach past it.
        self.next_row = len(self.tokens) - 1 if request.prompt_logprobs is None else 0
        self.computed = 0
        self.scheduled = 0  # computed, or in a step that is in flight, as far as that may reach
        self.in_flight = 0  # steps
        self.ahead: Work | None = None  # in flight, after a token that has yet to come back
        self.tables: list[PageTable] = []  # one for each cache group, while it holds pages
        self.whole_tables: list[array[int]] = []  # their pages, if all keep every position
        self.covered = 0  # a length that all its tables reach
        self.seat = NO_SEAT  # its number, while it holds pages
        self.context: Context | None = None  # in that seat, once a draw has needed it
        self.adapter_slot: Slot | None = None
        self.picture_slots: dict[int, Slot] = {}  # by the picture's position
        self.checkpoints: list[int] = []  # lengths at which others are likely to resume; sorted
        self.cached_tokens: int | None = None  # set when it first runs
        self.due: float = 0  # what its flow will have earned when its prompt is owed in full
        self.last_step = 0  # in which it had a row
        self.last_mask = 0
        self.mask: int | None = None  # the tokens that its constraints allow after the known ones
        self.passed_by = 0  # the tokens of the short requests that it gave way to
        self.short_until = 0  # up to this length it is preempted last, if another gave way to it
        self.ended = False
        self.drafts = DraftRecord()
        self.reads_history = request.sampler.reads_history
        # Its masks follow from its tokens, and not from their count alone.
        self.is_masked = not all(isinstance(each, BY_COUNT) for each in request.constraints)
        self.longest = len(prompt) + request.max_tokens
        self._stride = stride
        self._later_keys: list[bytes] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def gap(self) -> int:
        """Known tokens that no step has taken yet."""
        gap = len(self.tokens) - self.scheduled
        return gap if gap > 0 else 0

    @property
    def is_prefilling(self) -> bool:
        """It has more to compute than the token that it last sampled."""
        return len(self.tokens) - self.scheduled > (self.generated > 0)

    @property
    def can_run_ahead(self) -> bool:
        """A step in flight samples its next tokens, and cannot reach its last."""
        return self.ahead is None and len(self.tokens) <= self.scheduled < self.longest - 1

    @property
    def needs_mask(self) -> bool:
        return self.is_masked and self.mask is None

    @cached_property
    def coordinate_shift(self) -> int:
        """What to add to a generated token's position, for its coordinates."""
        return max(memoryview(self.request.coordinates).cast("i")) + 1 - len(self.request.prompt)

    def joined_in(self, start: int, end: int) -> abc.Sequence[tuple[int, int]]:
        """The joined ranges that end after `start` and begin before `end`."""
        if not (joined := self.request.joined):
            return ()
        first = bisect.bisect_right(joined, start, key=lambda bounds: bounds[1])
        return joined[first : bisect.bisect_left(joined, end, key=lambda bounds: bounds[0])]

    def pictures_in(self, start: int, end: int) -> abc.Sequence[Placement]:
        if not (pictures := self.request.pictures):
            return ()
        first = bisect.bisect_right(pictures, start, key=lambda p: p.position + p.picture.tokens)
        return pictures[first : bisect.bisect_left(pictures, end, key=lambda p: p.position)]

    def cut_before(self, position: int) -> int:
        """The last place, up to `position`, that is not inside a joined range."""
        around = self.joined_in(position, position)
        return around[0][0] if around else position

    @property
    def next_cut(self) -> int:
        """Where its shortest next span would end."""
        around = self.joined_in(self.scheduled, self.scheduled + 1)
        return around[0][1] if around else self.scheduled + 1

    def go_on_from(self, generated: abc.Iterable[int], scored: int) -> None:
        """Take over the tokens and the count of prompt scores that it was given elsewhere."""
        for token in generated:
            self.append(token)
        self.next_row = len(self.tokens) - 1 if self.generated else max(self.next_row, scored)

    def append(self, token: int) -> None:
        if self.tokens is self.request.prompt:
            self.tokens = self.tokens[:]
        self.tokens.append(token)
        self.mask = None

    def key(self, block: int) -> bytes:
        """The name of its tokens up to the end of a full block."""
        request = self.request
        given, later, stride = request.keys, self._later_keys, self._stride
        if block < len(given):
            return given[block]
        while (index := len(given) + len(later)) <= block:
            parent = self.key(index - 1) if index else root_key(request.salt, request.adapter)
            bounds = index * stride, (index + 1) * stride
            later.append(next_key(parent, self.tokens, *bounds, request.pictures, request.joined))
        return later[block - len(given)]


@dataclass(slots=True)
class Work:
    """One sequence's part of a step."""

    sequence: Sequence
    span: Span
    draws: list[Draw]
    drafts: list[int]  # the span's last tokens, which are guesses
    moves: Moves  # all that the span needs, so that it can run in any company
    awaits_mask: bool = False  # as a draw does; if its first still does when it returns, it is void


@dataclass(slots=True)
class Update:
    """What a step did for a sequence. A finish reason or an error makes it the last."""

    sequence: Sequence
    prompt_scores: list[Drawn] = field(default_factory=list)
    tokens: list[Drawn] = field(default_factory=list)
    vector: bytes = b""  # a pooling model's answer
    finish_reason: FinishReason | None = None
    error: RequestError | None = None
