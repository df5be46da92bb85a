"""What the probes report, and who is let into the queue."""

import asyncio
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from stanchion.api.budget import body_budget
from stanchion.api.service import Service
from stanchion.types.errors import UnavailableError

SPARE_SHARE = 8  # a full queue has an eighth more places, for clients that hold few


class ServerState:
    service: Service  # once `loaded` is set; until then only the probes can be answered

    def __init__(self, places: int, memory_bytes: int) -> None:
        self.bodies = body_budget(memory_bytes)
        self.loaded, self.draining = asyncio.Event(), False
        self.open_requests = 0
        self._places, self._taken = places, 0
        self._by_client = Counter[Hashable]()

    def attach(self, service: Service) -> None:
        self.service = service
        self.loaded.set()

    @property
    def is_healthy(self) -> bool:
        return not self.loaded.is_set() or self.service.engine.failure is None

    @property
    def is_ready(self) -> bool:
        serving = self.loaded.is_set() and self.is_healthy and not self.draining
        return serving and self.service.engine.worker_is_up

    @contextmanager
    def request(self) -> Iterator[None]:
        """Held from a request's headers to the last byte of its reply."""
        if self.draining:
            raise UnavailableError("the server is shutting down")
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    @contextmanager
    def place(self, client: Hashable) -> Iterator[None]:
        """A request takes one place however wide it is, and only once its body has arrived."""
        spare = -(-self._places // SPARE_SHARE)
        holds_few = self._by_client[client] < -(-spare // SPARE_SHARE)
        if self._taken >= self._places + (spare if holds_few else 0):
            raise queue_full()
        self._taken += 1
        self._by_client[client] += 1
        try:
            yield
        finally:
            self._taken -= 1
            self._by_client[client] -= 1
            if not self._by_client[client]:
                del self._by_client[client]


def queue_full() -> UnavailableError:
    return UnavailableError("the server's queue is full; try again shortly")
