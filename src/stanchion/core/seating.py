"""Starts and stops sequences: each takes its seat, pages and slots together, or waits for them."""

import bisect
from collections.abc import Callable

from stanchion.core.adapters import AdapterSlots
from stanchion.core.cache import CacheManager, Hit
from stanchion.core.config import SchedulerConfig
from stanchion.core.offload import Offload
from stanchion.core.pictures import PictureSlots
from stanchion.core.queue import Queue, give_way, gives_way
from stanchion.core.sequence import Sequence
from stanchion.core.shares import Shares, backlog, rows_until_due
from stanchion.core.stats import Stats
from stanchion.types.request import Request

LOOKAHEAD = 256  # flows that are searched for a short request, behind one that lacks pages


class InFlightError(Exception):
    """Nothing more can be scheduled until a step has returned."""


class Seating:
    """Calls `on_begin` when a sequence first begins to compute."""

    def __init__(
        self,
        config: SchedulerConfig,
        cache: CacheManager,
        adapters: AdapterSlots,
        pictures: PictureSlots,
        shares: Shares,
        stats: Stats,
        on_begin: Callable[[Sequence], None],
    ) -> None:
        self._config, self._cache, self._shares = config, cache, shares
        self._adapters, self._pictures = adapters, pictures
        self._stats, self._on_begin = stats, on_begin
        self._queue = Queue(cache.stride)
        self.running, self.waiting = self._queue.running, self._queue.waiting
        self.offload = Offload(config, cache, self._restored)
        # Who waits for each running sequence to compute a prefix, and the prefix's length.
        self._followers: dict[Sequence, list[tuple[int, Sequence]]] = {}
        self._may_admit = False  # something has changed since the queue last stood still

    def add(self, request: Request, owner: object, client: object) -> Sequence:
        self._may_admit = True
        return self._queue.add(request, owner, client)

    def admit(self) -> None:
        """Raises InFlightError if a sequence has to give way, and a step still holds it."""
        if self._may_admit:
            self._place_heads()
            self._may_admit = self._adapters.can_call

    def _place_heads(self) -> None:
        while heads := self._next_head():
            if self._place(heads[0]):
                continue
            if self._has_seat:  # so it is pages that it lacks
                if not self._let_short_ones_pass():
                    return
            elif not any(map(self._place, self._queue.heads_of_seated())):
                return

    def _next_head(self) -> list[Sequence]:
        self._take_slot_from(self._adapters.outranked())
        for sequence in self._adapters.call_next():
            self._queue.put(sequence)
        return self._queue.heads(1)

    def _take_slot_from(self, holders: list[Sequence]) -> None:
        if any(holder.in_flight for holder in holders):
            raise InFlightError
        for holder in holders:
            if holder in self.running:
                self._preempt(holder)
            else:
                self._adapters.release(holder)

    def _let_short_ones_pass(self) -> bool:
        """Whether any did. The first may then have a right to a seat that it did not have."""
        first, *others = self._queue.heads(LOOKAHEAD)
        passed_by = first.passed_by
        for sequence in others:
            if gives_way(first, sequence):
                if not self._place(sequence):
                    break
                give_way(first, sequence)
        return first.passed_by > passed_by

    @property
    def _has_seat(self) -> bool:
        return len(self.running) < self._cache.seats

    def _place(self, sequence: Sequence) -> bool:
        """Start it, or set it aside for its adapter or its prefix. False if there is no room."""
        if not self._adapters.admits(sequence):
            self._queue.set_aside(sequence)
            self._adapters.line_up(sequence)
            return True
        while not (self._has_seat and self._try_start(sequence)):
            outranked = self._queue.outranked_by(sequence)
            victim = outranked or self._queue.victim()
            if not (outranked or (self._has_seat and gives_way(victim, sequence))):
                return False
            if victim.in_flight:
                raise InFlightError
            if not outranked:
                give_way(victim, sequence)
            self._preempt(victim)
        return True

    def _try_start(self, sequence: Sequence) -> bool:
        shared, leader = self._cache.shared_prefix(sequence)
        if leader and _is_worth_following(leader, sequence):
            self._queue.set_aside(sequence)
            self._followers.setdefault(leader, []).append((shared, sequence))
            if shared not in leader.checkpoints:
                bisect.insort(leader.checkpoints, shared)
            return True
        hit = self._cache.look_up(sequence, shared)
        if not self.running or self._cache.fits(sequence, hit, beside=len(self.running)):
            self._start(sequence, hit)
            return True
        # A short request may borrow the pages that a long one will need only later.
        lender = max(self.running, key=lambda other: len(other.tokens))
        if gives_way(lender, sequence) and self._cache.fits(sequence, hit, beside=None):
            give_way(lender, sequence)
            self._start(sequence, hit)
            self._cache.take_reserved(sequence)
            return True
        return False

    def _start(self, sequence: Sequence, hit: Hit) -> None:
        self._queue.seat(sequence)
        self._cache.start(sequence, hit)
        self._adapters.hold(sequence)
        self._shares.start(sequence)
        if not self.offload.begin(sequence):
            self._begin_computing(sequence, hit.length)

    def _restored(self, sequence: Sequence, shared: int) -> None:
        """Start it over in the same seat, if the prefix cache now has more for it."""
        cached, hit = sequence.computed, self._cache.look_up(sequence, shared)
        if hit.length > cached:
            self._shares.stop(sequence)
            self._cache.stop(sequence)
            self._cache.release(sequence)
            self._cache.start(sequence, hit)
            self._shares.start(sequence)
            self._wake_followers(sequence, self._config.cache.max_length)
        self._may_admit = True
        self._begin_computing(sequence, cached)

    def _begin_computing(self, sequence: Sequence, cached: int) -> None:
        """`cached` is what the prefix cache had for it, before any restore."""
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self._stats.prefix_queries += len(sequence.tokens) * self._config.prefix_caching
            self._stats.prefix_hits += cached
            self.offload.stats.queries += (len(sequence.tokens) - cached) * self._config.offloads
            self.offload.stats.hits += sequence.computed - cached
            self._on_begin(sequence)

    def advanced(self, sequence: Sequence, rows: int) -> None:
        """A span of so many rows was committed."""
        if sequence in self._followers:
            self._wake_followers(sequence, sequence.computed)
        if rows > 1:  # a chunk frees pages, and publishes others
            self._may_admit = True

    def _wake_followers(self, leader: Sequence, length: int) -> None:
        for shared, follower in self._followers.pop(leader, ()):
            if shared > length:
                self._followers.setdefault(leader, []).append((shared, follower))
            elif not follower.ended:
                self._queue.put(follower)
                self._may_admit = True

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._stop(sequence)
        else:
            self._adapters.leave_line(sequence)
            self._adapters.release(sequence)
        self._queue.remove(sequence)
        self._may_admit = True

    def make_room(self) -> None:
        """Preempt the most expendable sequence. No step may be in flight."""
        self._preempt(self._queue.victim())

    def start_over(self) -> None:
        """Every sequence waits again, and nothing that the worker held is counted on."""
        for sequence in list(self.running):
            self._requeue(sequence)
        self._cache.forget()
        self.offload.forget()
        self._adapters.pool.forget()
        self._pictures.pool.forget()

    def _preempt(self, sequence: Sequence) -> None:
        self._stats.preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        assert not sequence.in_flight
        self._stop(sequence)
        sequence.computed = sequence.scheduled = 0
        self._queue.put(sequence)

    def _stop(self, sequence: Sequence) -> None:
        self.offload.stop(sequence)
        self._cache.stop(sequence)
        self._shares.stop(sequence)
        self._wake_followers(sequence, self._config.cache.max_length)
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        """A page or a slot is free only when the last step that names it has returned."""
        if not sequence.in_flight:
            self._cache.release(sequence)
            self._adapters.release(sequence)
            self._pictures.release(sequence)
            self._may_admit = True


def _is_worth_following(leader: Sequence, sequence: Sequence) -> bool:
    """Not if the leader's turn comes much later than the sequence's own would."""
    own = backlog(sequence.flow) + 2 * len(sequence.tokens)
    return (leader.flow.priority, rows_until_due(leader)) <= (sequence.flow.priority, own)
