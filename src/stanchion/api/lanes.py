"""Threads for work that would hold up the event loop, which also drives the engine."""

import asyncio
import bisect
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

BODY_SIZES = (4 << 10, 64 << 10, 1 << 20)  # that part the lanes
IMAGE_SIZES = (16 << 20, 200 << 20)  # in bytes while they are decoded: small ones, photos, the rest
GRAMMAR_SECONDS = (0.05,)  # to compile one


class Lane:
    """Clients take turns at its threads."""

    def __init__(self, threads: int) -> None:
        self._threads, self._pool = threads, ThreadPoolExecutor(threads)
        # Work waits here, since the pool's own queue would keep it alive after its client left.
        self._idle = asyncio.Semaphore(threads)
        self._turns: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, work: Callable[[], T], client: Hashable = None) -> T:
        async with self._turns.setdefault(client, asyncio.Semaphore(self._threads)):
            await self._idle.acquire()
            running = asyncio.get_running_loop().run_in_executor(self._pool, work)
            running.add_done_callback(self._finish)
            return await asyncio.shield(running)

    def _finish(self, running: "asyncio.Future[T]") -> None:
        self._idle.release()
        running.exception()  # marks it as seen, in case its client has left


class Lanes:
    """Work queues only behind work of its own kind and size."""

    def __init__(self) -> None:
        self.replies = Lane(1)
        self._grammars = [Lane(1), Lane(2)]
        self._images = [Lane(1), Lane(2), Lane(1)]
        self._bodies = [Lane(2), *(Lane(1) for _ in BODY_SIZES)]

    def for_body(self, size: int) -> Lane:
        return self._bodies[bisect.bisect_left(BODY_SIZES, size)]

    def for_grammar(self, seconds: float) -> Lane:
        return self._grammars[bisect.bisect_left(GRAMMAR_SECONDS, seconds)]

    def for_image(self, scratch_bytes: int) -> Lane:
        return self._images[bisect.bisect_left(IMAGE_SIZES, scratch_bytes)]
