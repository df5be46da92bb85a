"""Spreads a burst of work over turns of the event loop.

A client can close thousands of connections at once. The loop would deal with them all in one turn,
and a probe or a step would wait for that.
"""

import asyncio
from collections import deque
from collections.abc import Callable

CALLS_IN_A_TURN = 32  # as many connections as a turn accepts, so that it keeps up with them


class Pacer:
    def __init__(self) -> None:
        self._waiting: deque[Callable[[], object]] = deque()

    def call(self, callback: Callable[[], object]) -> None:
        """In a later turn, after those that came before it."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._release)
        self._waiting.append(callback)

    def _release(self) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(min(CALLS_IN_A_TURN, len(self._waiting))):
            loop.call_soon(self._waiting.popleft())
        if self._waiting:
            loop.call_soon(self._release)
