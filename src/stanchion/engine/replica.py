"""One copy of the model, less its workers: a scheduler and its recovery, behind plain data."""

from collections import OrderedDict, abc
from dataclasses import dataclass, replace

from stanchion.core import routing
from stanchion.core.config import SchedulerConfig
from stanchion.core.recovery import Recovery, Suspicion
from stanchion.core.scheduler import Scheduler
from stanchion.core.sequence import Sequence, Update
from stanchion.types.errors import RequestError
from stanchion.types.request import FinishReason, Request
from stanchion.types.step import Drawn, LateMasks, Step
from stanchion.types.transfer import Transfer


@dataclass(frozen=True, slots=True)
class Past:
    """All that a stream needs to go on elsewhere. Equal bits make its pages not worth taking."""

    generated: abc.Sequence[int] = ()
    scored: int = 0  # positions whose logits it no longer needs
    cached_tokens: int | None = None
    suspicion: Suspicion | None = None


@dataclass(frozen=True, slots=True)
class Stream:
    """One choice of a request."""

    number: int  # its name on every replica
    request: Request
    owner: abc.Hashable = None  # the same for all the choices of a request
    client: abc.Hashable = None
    past: Past = Past()

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.past.generated)


@dataclass(slots=True)
class Output:
    """What a step did for a stream. A finish reason or an error makes it the last."""

    number: int
    replica: int
    cached_tokens: int
    prompt_scores: list[Drawn]
    tokens: list[Drawn]
    vector: bytes
    finish_reason: FinishReason | None
    error: RequestError | None


class Replica:
    def __init__(self, index: int, config: SchedulerConfig) -> None:
        self.index = index
        self.scheduler = Scheduler(config)
        self.recovery = Recovery(self.scheduler)
        self.is_up = False  # its workers are loaded, and have passed a canary
        self._streams: dict[Sequence, Stream] = {}
        self._sequences: dict[int, Sequence] = {}  # in order of arrival
        self._unstarted: dict[int, int] = {}  # the rows before each one's next token
        self._backlog = self._received = 0
        # What it was sent, not what its cache holds: a queued prompt draws its like too.
        self._prefixes: OrderedDict[bytes, None] = OrderedDict()

    @property
    def unfinished(self) -> int:
        return len(self._sequences)

    @property
    def load(self) -> routing.Load:
        return routing.Load(self._prefixes, self.unfinished, self._backlog, self._received)

    def next_commands(self) -> list[Step | LateMasks | Transfer]:
        """All that can be sent now, in order."""
        return self.recovery.next_commands() if self.is_up else []

    def add(self, stream: Stream, marks: list[routing.Landmark]) -> None:
        request, past = stream.request, stream.past
        sequence = self.scheduler.add(
            request, stream.owner, stream.client, generated=past.generated, scored=past.scored
        )
        sequence.cached_tokens = past.cached_tokens
        if past.suspicion:
            self.recovery.adopt(sequence, past.suspicion)
        self._streams[sequence], self._sequences[stream.number] = stream, sequence
        rows = stream.length - routing.shared_length(marks, self._prefixes)
        self._unstarted[stream.number] = rows
        self._backlog += rows
        self._received += 1
        self._remember(marks)

    def _remember(self, marks: list[routing.Landmark]) -> None:
        for mark in reversed(marks):  # the longest ages first
            self._prefixes[mark.key] = None
            self._prefixes.move_to_end(mark.key)
        while len(self._prefixes) > self.scheduler.config.cache.pages[0]:
            self._prefixes.popitem(last=False)

    def abort(self, number: int) -> None:
        sequence = self._sequences.pop(number)
        del self._streams[sequence]
        self._backlog -= self._unstarted.pop(number, 0)
        self.scheduler.end(sequence)
        config = self.scheduler.config
        if config.prefix_caching:  # a conversation's next turn begins with this reply too
            self._remember(routing.landmarks(sequence.key, sequence.computed, config.cache.stride))

    def take_outputs(self) -> list[Output]:
        outputs = []
        for update in self.scheduler.take_updates():
            if stream := self._streams.get(update.sequence):
                outputs.append(self._output(stream, update))
                if update.finish_reason or update.error:
                    self.abort(stream.number)
                elif update.tokens:
                    self._backlog -= self._unstarted.pop(stream.number, 0)
        return outputs

    def _output(self, stream: Stream, update: Update) -> Output:
        return Output(
            stream.number,
            self.index,
            update.sequence.cached_tokens or 0,
            update.prompt_scores,
            update.tokens,
            update.vector,
            update.finish_reason,
            update.error,
        )

    def give_up_waiting(self, count: int, others_up: int) -> list[Stream]:
        """The newest that have no seat and may leave, oldest first. Take its outputs before."""
        leaving: list[Sequence] = []
        for sequence in reversed(self._sequences.values()):
            if len(leaving) == count:
                break
            if sequence in self.scheduler.waiting and not self.recovery.holds(sequence, others_up):
                leaving.append(sequence)
        return [self._give_up(sequence) for sequence in reversed(leaving)]

    def _give_up(self, sequence: Sequence) -> Stream:
        stream, suspicion = self._streams[sequence], self.recovery.suspicion_of(sequence)
        generated = sequence.tokens[len(stream.request.prompt) :]
        past = Past(generated, sequence.next_row, sequence.cached_tokens, suspicion)
        self.abort(stream.number)
        return replace(stream, past=past)

    def forget_prefixes(self) -> None:
        self._prefixes.clear()
