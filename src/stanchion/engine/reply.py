"""The output of one request, as its caller reads it, and the memory that it takes."""

import asyncio
import sys
from array import array
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Self

import msgspec

from stanchion.engine.admission import Job
from stanchion.text.formats.pieces import Piece, merged
from stanchion.types.errors import RequestError
from stanchion.types.request import FinishReason
from stanchion.types.step import Drawn

CHOICE_BYTES = 6 << 10  # for its sequence, its detokenizer and its newest deltas
TOKEN_BYTES, TOP_LOGPROB_BYTES = 16, 8  # in PackedTokens
TEXT_BYTES = 16  # for a typical token's text, which is held twice
VECTOR_ENTRY_BYTES = 16  # that take as long to write as a token
LOOSE_DELTAS = 32  # that a reader may lag by and still get one for each step


class PackedTokens:
    """A list of Drawn in a tenth of the memory. Logprobs are float32, so nothing is lost."""

    __slots__ = ("_ends", "_logprobs", "_ranks", "_top_ids", "_top_logprobs", "ids")

    def __init__(self) -> None:
        self.ids, self._logprobs, self._ranks = array("i"), array("f"), array("i")
        self._ends, self._top_ids, self._top_logprobs = array("I"), array("i"), array("f")

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Drawn]:
        start, columns = 0, (self.ids, self._logprobs, self._ranks, self._ends)
        for token, logprob, rank, end in zip(*columns, strict=True):
            ids, logprobs = self._top_ids[start:end], self._top_logprobs[start:end]
            yield Drawn(token, logprob, rank, ids.tolist(), logprobs.tolist())
            start = end

    def append(self, drawn: Drawn) -> None:
        self.ids.append(drawn.token)
        self._logprobs.append(drawn.logprob)
        self._ranks.append(drawn.rank)
        self._top_ids.extend(drawn.top_ids)
        self._top_logprobs.extend(drawn.top_logprobs)
        self._ends.append(len(self._top_ids))

    def extend(self, tokens: Iterable[Drawn]) -> None:
        for drawn in tokens:
            self.append(drawn)


Tokens = list[Drawn] | PackedTokens


class Delta(msgspec.Struct):
    """A choice's output since its last delta. The first one carries the prompt's scores."""

    index: int  # among all the reply's choices
    job: Job
    text: str = ""
    pieces: list[Piece] = []  # the text, sorted by the job's layout
    tokens: Tokens = []
    prompt_scores: Tokens = []  # from the second token on
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    vector: bytes = b""  # float32, from a pooling model

    @classmethod
    def packed(cls, index: int, job: Job) -> Self:
        """An empty one, to extend with many."""
        return cls(index, job, tokens=PackedTokens())

    @property
    def entries(self) -> int:
        """Its tokens and logprobs, which measure the work of writing it."""
        request = self.job.request
        scores = len(self.prompt_scores) * (1 + (request.prompt_logprobs or 0))
        tokens = len(self.tokens) * (1 + request.top_logprobs)
        return 1 + scores + tokens + len(self.vector) // VECTOR_ENTRY_BYTES

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.pieces[-1:] = merged([*self.pieces[-1:], *later.pieces])
        self.tokens.extend(later.tokens)
        self.reasoning_tokens += later.reasoning_tokens
        self.prompt_scores = self.prompt_scores or later.prompt_scores
        self.cached_tokens, self.vector = later.cached_tokens, later.vector
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason


def job_bytes(job: Job) -> int:
    """What a job holds before it has generated anything."""
    top = job.request.prompt_logprobs
    scores = 0 if top is None else TOKEN_BYTES + TOP_LOGPROB_BYTES * top
    choice = CHOICE_BYTES + len(job.prompt) * (4 + scores) + job.vector_bytes
    prompt = sys.getsizeof(job.text) + 8 * len(job.prompt) + len(job.request.coordinates)
    images = sum(source.held_bytes for source in job.pixel_sources)
    return prompt + images + job.params.n * choice


def token_bytes(job: Job) -> int:
    """What each generated token adds until it is read, if its text is of typical length."""
    return TOKEN_BYTES + TEXT_BYTES + TOP_LOGPROB_BYTES * job.request.top_logprobs


def _unread_bytes(delta: Delta) -> int:
    each = TOKEN_BYTES + TOP_LOGPROB_BYTES * delta.job.request.top_logprobs
    return len(delta.tokens) * each + 2 * len(delta.text)


class Reply:
    """Use it in a `with` block: leaving the block stops whatever is still being generated.

    A stream calls `take` as its `news` comes; others wait until it has `finished`. The engine never
    waits for the reader: what is unread is packed, and `hold`, which may raise, hears its size.
    """

    def __init__(
        self,
        jobs: list[Job],
        abort: Callable[["Reply"], None],
        hold: Callable[[int], None],
        stream_interval: int,  # the server's minimum
    ) -> None:
        self.jobs = jobs
        self.entries = self.generated = 0  # in all its deltas
        # Over all its choices, by time.monotonic.
        self.scheduled_at: float | None = None
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self._abort, self._hold = abort, hold
        self._width = self._unfinished = sum(job.params.n for job in jobs)
        self._most_loose = 0  # until a stream asks: loose deltas are many objects to collect
        self._packed: OrderedDict[int, Delta] = OrderedDict()  # by choice; older than the loose
        self._loose: deque[Delta] = deque()
        self._interval = max([stream_interval, *(job.params.stream_interval for job in jobs)])
        self._gathering: dict[int, Delta] = {}  # by choice, from its second delta on
        self._unread_bytes = 0
        self._error: RequestError | None = None
        self._waiter: asyncio.Future[None] | None = None  # its one reader
        self._alarm: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()
        if not self._unfinished:
            self._ended.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._abort(self)
        if self._alarm:
            self._alarm.cancel()

    def put(self, delta: Delta, now: float) -> None:
        self._unread_bytes += _unread_bytes(delta)
        self._hold(self._unread_bytes)
        self.entries += delta.entries
        self.generated += len(delta.tokens)
        self.first_token_at, self.last_token_at = self.first_token_at or now, now
        if gathered := self._gathering.get(delta.index):
            gathered.extend(delta)
            if len(gathered.tokens) < self._interval and not delta.finish_reason:
                return
            delta = self._gathering.pop(delta.index)
        self._offer(delta)
        if delta.finish_reason:
            self._unfinished -= 1
            if not self._unfinished:
                self._ended.set()
        elif self._interval > 1:
            self._gathering[delta.index] = Delta.packed(delta.index, delta.job)

    def _offer(self, delta: Delta) -> None:
        self._loose.append(delta)
        if len(self._loose) > self._most_loose:
            self._pack(self._loose.popleft())
        self._wake()

    def fail(self, error: RequestError) -> None:
        while self._gathering:
            if (delta := self._gathering.popitem()[1]).tokens:
                self._offer(delta)
        self._error = error.with_traceback(None)  # whose frames may refer to this reply
        self._wake()
        self._ended.set()

    def _pack(self, delta: Delta) -> None:
        if delta.index not in self._packed:
            self._packed[delta.index] = Delta.packed(delta.index, delta.job)
        self._packed[delta.index].extend(delta)

    def take(self, most: int) -> tuple[list[Delta], int]:
        """The oldest unread deltas, until their entries reach `most`, and those entries."""
        deltas, entries = [], 0
        while entries < most and (self._packed or self._loose):
            delta = self._packed.popitem(last=False)[1] if self._packed else self._loose.popleft()
            self._unread_bytes -= _unread_bytes(delta)
            entries += delta.entries
            deltas.append(delta)
        return deltas, entries

    @property
    def is_all_taken(self) -> bool:
        """Nothing more will come. `finished` then says whether a choice failed."""
        return self._ended.is_set() and not (self._packed or self._loose)

    def news(self, deadline: float) -> Awaitable[None]:
        """Ends with the next delta or failure, and by the loop's time `deadline` at the latest.

        Even if deltas are unread it lets the loop turn, so that a backlog does not hold it.
        A timer for each token would be dear, so one serves many calls, and may ring early.
        """
        self._most_loose = LOOSE_DELTAS + self._width
        if self._packed or self._loose:
            return asyncio.sleep(0)
        self._alarm = self._alarm or self._loop.call_at(deadline, self._ring)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _ring(self) -> None:
        self._alarm = None
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def finished(self) -> None:
        """Raises the error of a choice that failed."""
        await self._ended.wait()
        if self._error is not None:
            raise self._error

    def choices(self) -> list[Delta]:
        """Each choice as far as it came, in order. Once it has ended, any thread may ask."""
        while self._loose:
            self._pack(self._loose.popleft())
        jobs = enumerate(job for job in self.jobs for _ in range(job.params.n))
        return [self._packed.get(index) or Delta(index, job) for index, job in jobs]
