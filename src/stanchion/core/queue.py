"""Who gets the next seat, and who gives one up."""

import bisect
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter

from stanchion.core.sequence import Client, Flow, Sequence
from stanchion.types.request import Request

SHORT = 8  # a request is short beside a sequence this many times as long
# Nobody gives way to a client with more requests waiting: they would keep a full pool thrashing.
CROWD = 8

by_arrival = attrgetter("arrival")
by_priority = attrgetter("flow.priority")


def _place_in_queue(flow: Flow) -> tuple[int, int, int]:
    return flow.priority, len(flow.running), flow.turn


def _place_of_client(client: Client) -> tuple[int, ...]:
    priority, *place = _place_in_queue(client.queue[0])
    return priority, len(client.running), *place


def outranks(sequence: Sequence, victim: Sequence) -> bool:
    """By priority, or else because moving a seat would leave two clients or flows more even."""
    own, other = sequence.flow, victim.flow
    fewer, more = (own, other) if own.client is other.client else (own.client, other.client)
    return (own.priority, len(fewer.running) + 1) < (other.priority, len(more.running))


def gives_way(longer: Sequence, sequence: Sequence) -> bool:
    """To new, short requests, until they add up to its own length. So it cannot starve."""
    flow, length = sequence.flow, len(longer.tokens)
    is_new = sequence.cached_tokens is None and not flow.running
    is_crowded = len(flow.client.queue) > CROWD
    is_short = SHORT * len(sequence.tokens) <= length
    is_patient = longer.passed_by < length and flow.priority <= longer.flow.priority
    return is_new and is_short and is_patient and not is_crowded


def give_way(longer: Sequence, sequence: Sequence) -> None:
    longer.passed_by += len(sequence.tokens)
    sequence.short_until = len(longer.tokens) // SHORT


def interleave(sequences: list[Sequence], party: Callable[[Sequence], object]) -> list[Sequence]:
    """One of each party's, then a second of each, and so on."""
    rounds: Counter[object] = Counter()

    def next_round(sequence: Sequence) -> int:
        rounds[own := party(sequence)] += 1
        return rounds[own]

    return sorted(sequences, key=next_round)


def in_turns(sequences: Iterable[Sequence]) -> list[Sequence]:
    """Flow by flow. Who has waited longest for a row goes first."""
    return interleave(sorted(sequences, key=attrgetter("last_step")), attrgetter("flow"))


def _expendability(sequence: Sequence) -> tuple[int, ...]:
    flow, is_short = sequence.flow, len(sequence.tokens) <= sequence.short_until
    return (
        flow.priority,
        not is_short,
        len(flow.client.running),
        len(flow.running),
        sequence.arrival,
    )


class Queue:
    """Clients, and each one's flows, go by priority, then by fewest seats held, then in turns."""

    def __init__(self, stride: int) -> None:
        self.running: dict[Sequence, None] = {}
        self.waiting: set[Sequence] = set()  # in the queue, or set aside
        self._stride = stride
        self._clients: dict[object, Client] = {}
        self._tickets = itertools.count()

    @contextmanager
    def _changing(self, flow: Flow) -> Iterator[None]:
        queue = flow.client.queue
        if flow.waiting:
            del queue[bisect.bisect_left(queue, _place_in_queue(flow), key=_place_in_queue)]
        yield
        if flow.waiting:
            bisect.insort(queue, flow, key=_place_in_queue)

    def add(self, request: Request, owner: object, client_name: object) -> Sequence:
        ticket, client = next(self._tickets), self._clients.get(client_name) or Client(client_name)
        self._clients[client_name] = client
        new = Flow(client, object() if owner is None else owner, request.priority, ticket)
        flow = client.flows.setdefault((new.owner, new.priority), new)
        flow.unfinished += 1
        sequence = Sequence(request, flow, ticket, self._stride)
        self.put(sequence)
        return sequence

    def put(self, sequence: Sequence) -> None:
        """Into the queue, whether it is new, running or set aside."""
        with self._changing(sequence.flow):
            self._unseat(sequence)
            bisect.insort(sequence.flow.waiting, sequence, key=by_arrival)
        self.waiting.add(sequence)

    def set_aside(self, sequence: Sequence) -> None:
        """It goes on waiting, but is not offered a seat until it is put back."""
        with self._changing(flow := sequence.flow):
            at = bisect.bisect_left(flow.waiting, sequence.arrival, key=by_arrival)
            if flow.waiting[at : at + 1] == [sequence]:
                del flow.waiting[at]

    def seat(self, sequence: Sequence) -> None:
        self.set_aside(sequence)
        with self._changing(flow := sequence.flow):
            flow.running.add(sequence)
        flow.client.running.add(sequence)
        self.waiting.remove(sequence)
        self.running[sequence] = None

    def _unseat(self, sequence: Sequence) -> None:
        sequence.flow.running.discard(sequence)
        sequence.flow.client.running.discard(sequence)
        self.running.pop(sequence, None)

    def remove(self, sequence: Sequence) -> None:
        self.set_aside(sequence)
        with self._changing(flow := sequence.flow):
            self._unseat(sequence)
            flow.turn = next(self._tickets)
        self.waiting.discard(sequence)
        flow.unfinished -= 1
        if not flow.unfinished:
            del flow.client.flows[flow.owner, flow.priority]
        if not flow.client.flows:
            del self._clients[flow.client.name]

    def heads(self, count: int) -> list[Sequence]:
        """The next sequence of each of the first flows."""
        clients = (client for client in self._clients.values() if client.queue)
        first = heapq.nsmallest(count, clients, key=_place_of_client)
        flows = (flow for client in first for flow in client.queue)
        return [flow.waiting[0] for flow in itertools.islice(flows, count)]

    def heads_of_seated(self) -> list[Sequence]:
        """The next sequence of each client that has seats to move between its flows."""
        clients = (client for client in self._clients.values() if len(client.running) > 1)
        return [client.queue[0].waiting[0] for client in clients if client.queue]

    def victim(self) -> Sequence:
        """The running sequence to preempt first."""
        return max(self.running, key=_expendability)

    def outranked_by(self, sequence: Sequence) -> Sequence | None:
        """The one to preempt for it: the first of all, or else the first of its own client's."""
        for rivals in self.running, sequence.flow.client.running:
            if rivals and outranks(sequence, victim := max(rivals, key=_expendability)):
                return victim
        return None
