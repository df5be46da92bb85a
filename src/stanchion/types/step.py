"""The one kind of step, as the scheduler hands it to a worker."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from stanchion.types.cache import CacheGroup
from stanchion.types.moves import NO_SLOT, Moves
from stanchion.types.speculation import Speculation

LAST_SAMPLED = -3  # as a span's token, or a history's last: what the row before it sampled
SAMPLE = -1  # as a target: draw the token
NOT_FINITE = -1  # as a drawn token: the logits hold NaN or infinity
NO_TOKEN = -2  # as a drawn token: the mask allows nothing
NO_SEAT = -1
AXES = 3  # of a row's coordinates
TOKEN_BYTES = array("i").itemsize

# Any integers will do. The wire reads the type at run time, and an array crosses it as raw bytes.
if TYPE_CHECKING:
    PageIds = Sequence[int]
else:
    PageIds = array


class Insert(NamedTuple):
    """The rows of the picture in a slot stand for the tokens from `position` on."""

    position: int
    slot: int


class Leeway(NamedTuple):
    """Makes a span of one row relative: it goes on from where its seat's last span ended.

    Its `start` holds if that one accepts no draft, and its tables cover the latest start too.
    """

    slack: int  # the drafts that may yet be accepted
    drafts: int  # the most of that span's guesses that it verifies, each with a draw like its own


@dataclass(slots=True)  # never changed, but a frozen one is slow to make
class Span:
    """Consecutive tokens of one sequence, computed on top of its cached context."""

    start: int  # tokens already in the cache
    tokens: list[int]  # never empty
    # A page table for each cache group, from its first_page to the end or past it.
    tables: Sequence[PageIds]
    scored: int  # trailing rows that need logits; may be 0
    # Ranges of positions, start and end, whose rows see each other. Each lies wholly in the span.
    joined: Sequence[tuple[int, int]] = ()
    coordinates: bytes = b""  # int32, AXES for each row; if empty, each is the row's position
    inserts: Sequence[Insert] = ()  # those that overlap it
    adapter: int = NO_SLOT
    guesses: int = 0  # drafts to return with its results; its tables cover as many more positions
    next_token: int = SAMPLE  # the one after its last, if that is known; a draft head reads it
    least_chance: float = 0.0  # that its guesses so far are all right, for one more to pay
    # Its sequence's number among those that hold pages. If a later span in that seat has the very
    # same object as its first table, the table has only grown, so its readers may keep a copy.
    seat: int = NO_SEAT
    leeway: Leeway | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def count_rows(spans: list[Span]) -> int:
    return sum([len(span.tokens) for span in spans])


# The numbers of a Sampler, in order, with their codes in `struct`.
SAMPLER_NUMBERS = {
    "seed": "Q", "choice": "Q", "temperature": "d", "top_k": "d", "top_p": "d", "min_p": "d",
    "repetition_penalty": "d", "frequency_penalty": "d", "presence_penalty": "d",
    "prompt_length": "q", "bias_count": "q",
}  # fmt: skip


@dataclass(frozen=True)
class Sampler:
    """The part of sampling that is fixed for a sequence. The defaults are greedy."""

    seed: int = 0  # unsigned, 64 bits
    choice: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    prompt_length: int = 0
    bias_ids: bytes = b""  # int32
    bias_values: bytes = b""  # float32
    wants_logprobs: bool = True  # if not, a back end may give each Drawn its token alone

    @property
    def reads_history(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)

    @property
    def bias_count(self) -> int:
        return len(self.bias_ids) // TOKEN_BYTES

    @cached_property
    def packed(self) -> bytes:
        """SAMPLER_NUMBERS, so that a step's become one table without being read one by one."""
        layout = "".join(SAMPLER_NUMBERS.values())
        return struct.pack(layout, *[getattr(self, name) for name in SAMPLER_NUMBERS])


GREEDY = Sampler()  # also for a prompt's scores, so it wants logprobs


@dataclass(eq=False, frozen=True, slots=True)
class Context:
    """A seated sequence's known tokens. They only grow, so its readers may keep a copy."""

    tokens: "array[int]"
    seat: int
    lookup: Speculation | None = None  # asks for n-gram guesses with every sampled token


@dataclass(slots=True)  # as Span is
class Draw:
    """What to do with one row of logits: sample a token, or score the one that is given."""

    sampler: Sampler
    position: int  # of the token that the row predicts
    target: int  # that token, or SAMPLE
    top_logprobs: int
    # int32 tokens to penalise, or empty for no penalties. With a context they are only the last
    # ones before `position`. Without, those from `position` on are ignored.
    history: bytes
    mask: bytes  # bit i allows token i; empty allows all
    awaits_mask: bool = False  # it follows from a token that is being sampled: see LateMasks
    context: Context | None = None

    def at(self, position: int, history: bytes) -> "Draw":
        top, mask, awaits = self.top_logprobs, self.mask, self.awaits_mask
        return Draw(self.sampler, position, self.target, top, history, mask, awaits, self.context)

    def with_mask(self, mask: bytes | None) -> "Draw":
        """It goes on awaiting one that was not made."""
        if mask is None:
            return self
        top, past = self.top_logprobs, self.history
        return Draw(self.sampler, self.position, self.target, top, past, mask, False, self.context)

    def with_whole_history(self) -> "Draw":
        if self.context is None or not self.history:
            return self
        known = self.context.tokens[: self.position - len(self.history) // TOKEN_BYTES]
        return self.at(self.position, known.tobytes() + self.history)


class Drawn(NamedTuple):
    """A token with its raw logprob and rank, and the likeliest tokens, best first."""

    token: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]
    vector: bytes = b""  # float32; a pooling model answers each draw with this alone
    guesses: Sequence[int] = ()  # at the tokens that follow this one


@dataclass(frozen=True, slots=True)
class Step:
    """Spans of distinct sequences, and a draw for each scored row, in the same order."""

    spans: list[Span]
    draws: list[Draw]
    moves: Moves = field(default_factory=Moves)

    def validate(self, groups: Sequence[CacheGroup]) -> None:
        scored, ends = 0, []
        for span in self.spans:
            rows, leeway = len(span.tokens), span.leeway
            if span.start < 0 or not rows or not 0 <= span.scored <= rows:
                raise ValueError("a span is empty, or scores rows that it lacks")
            if len(span.tables) != len(groups):
                raise ValueError("a span needs one page table for each cache group")
            scored += span.scored
            ends.append(span.start + rows + span.guesses + (sum(leeway) if leeway else 0))
        for index, group in enumerate(groups):
            size, keeps_all = group.page_size, group.reach is None
            for span, end in zip(self.spans, ends, strict=True):
                skipped = 0 if keeps_all else group.first_page(span.start)
                if (skipped + len(span.tables[index])) * size < end:
                    raise ValueError("a span's pages do not cover it")
        if len(self.draws) != scored:
            raise ValueError("each scored row needs one draw")


@dataclass(frozen=True, slots=True)
class LateMasks:
    """Follows a step with draws that await masks, and arrives while its forward pass runs.

    It has one for each of them once relative spans are resolved, in order, or else none. A draw
    whose mask was not made is drawn all the same, but neither it nor those after it stand.
    """

    masks: list[bytes | None]

    def given_to(self, draws: list[Draw]) -> list[Draw]:
        masks = iter(self.masks)
        return [draw.with_mask(next(masks, None)) if draw.awaits_mask else draw for draw in draws]
