"""Memory that requests reserve, and wait for."""

import asyncio
import bisect
from collections import Counter
from collections.abc import Hashable
from operator import attrgetter
from typing import Self

from stanchion.types.errors import InvalidRequestError, UnavailableError

FLAG = "--request-memory-bytes"
# A client leaves free this part of what it holds. Its replies may grow into most of that.
MARGIN, LEAST_MARGIN = 8, 32


class Pool:
    def __init__(self, size: int) -> None:
        self.free = size
        self.held = Counter[Hashable]()  # by client

    def room(self, client: Hashable, margin: int = MARGIN) -> int:
        return max(0, self.free - self.held[client] // margin)

    def fits(self, reservation: "Reservation") -> bool:
        """A quarter of the room is left, so that a smaller one of the same client finds some."""
        return reservation.size <= self.room(reservation.client) * 3 // 4

    def take(self, client: Hashable, size: int) -> None:
        self.free -= size
        self.held[client] += size
        if not self.held[client]:
            del self.held[client]


class Budget(Pool):
    """Reservations go by priority, and then by arrival. One that fits may pass those that do not.

    Those that have passed hold so little between them that the largest fits beside them. So once
    those ahead of it have left, it has its turn.
    """

    def __init__(self, size: int, largest: int) -> None:
        super().__init__(size)
        self.size, self.largest = size, largest
        self.waiting: list[Reservation] = []
        self.passing = Pool((size - 4 * (largest // 3 + 1)) * MARGIN // (MARGIN + 1))
        self._stalled = set[Hashable]()  # the clients that wait
        self._is_all_stalled = self._is_stale = False

    def reserve(
        self, size: int, priority: int = 0, client: Hashable = None, scratch: int = 0
    ) -> "Reservation":
        """`scratch` is needed only at the start. It never gets a request refused."""
        self.check(size)
        scratch = min(scratch, self.largest - size)
        reservation = Reservation(self, size + scratch, priority, client, scratch)
        if self.waiting and not self._is_stale and self.waiting[-1].priority <= priority:
            self._grant_or_queue(reservation)  # or a burst would walk the queue for each arrival
        else:
            bisect.insort(self.waiting, reservation, key=attrgetter("priority"))
            self.grant()
        return reservation

    def check(self, size: int) -> None:
        if size > self.largest:
            raise InvalidRequestError(
                f"the request needs more than the {self.largest:,} bytes that {FLAG} allows it; "
                "send less, or ask for fewer choices, tokens or logprobs"
            )

    def grant(self) -> None:
        queue, self.waiting = self.waiting, []
        self._stalled, self._is_all_stalled, self._is_stale = set(), False, False
        for reservation in queue:
            self._grant_or_queue(reservation)

    def _grant_or_queue(self, reservation: "Reservation") -> None:
        """While a client holds memory that it got in turn, its queue stands in no equal's way."""
        client = reservation.client
        is_outranked = bool(self.waiting) and self.waiting[0].priority < reservation.priority
        passes = self._is_all_stalled or is_outranked or client in self._stalled
        if self.fits(reservation) and (not passes or self.passing.fits(reservation)):
            reservation.take(passes)
            return
        self.waiting.append(reservation)
        self._stalled.add(client)
        self._is_all_stalled |= not passes and self.held[client] == self.passing.held[client]

    def grant_soon(self) -> None:
        """Once for all who leave together, since it walks the whole queue."""
        if self.waiting and not self._is_stale:
            self._is_stale = True
            asyncio.get_running_loop().call_soon(self.grant)


def body_budget(total: int) -> Budget:
    """For bodies that are being read or are waiting. It is a pool apart, or they could fill the
    memory that they wait for. The largest fits beside a third of a pool of unfinished ones.
    """
    return Budget(total // 4, total // 12)


def request_budget(total: int) -> Budget:
    """For requests from their start to the last byte of their reply."""
    return Budget(total - total // 4, total // 2)


class Reservation:
    """Use it in a `with` block, and wait for `granted`."""

    def __init__(
        self, budget: Budget, size: int, priority: int, client: Hashable, scratch: int
    ) -> None:
        self.size, self.priority, self.client = size, priority, client
        self.granted = asyncio.Event()
        self._budget, self._scratch = budget, scratch
        self._passed_with = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.granted.is_set():
            self._budget.take(self.client, -self.size)
            self._budget.passing.take(self.client, -self._passed_with)
        else:
            self._budget.waiting.remove(self)
        self._budget.grant_soon()

    def take(self, passes: bool) -> None:
        self._passed_with = self.size if passes else 0
        self._budget.take(self.client, self.size)
        self._budget.passing.take(self.client, self._passed_with)
        self.granted.set()

    def free_scratch(self) -> None:
        if self._scratch:
            passed = min(self._scratch, self._passed_with)
            self._budget.take(self.client, -self._scratch)
            self._budget.passing.take(self.client, -passed)
            self.size -= self._scratch
            self._passed_with -= passed
            self._scratch = 0
            self._budget.grant_soon()

    def cover(self, size: int) -> None:
        """Grow to `size` at once, or raise: two that waited to grow could wait for each other."""
        if size > self.size:
            self._budget.check(size)
            if size - self.size > self._budget.room(self.client, LEAST_MARGIN):
                raise UnavailableError(f"the request has outgrown what is left of {FLAG}")
            self._budget.take(self.client, size - self.size)
            self.size = size
