"""Reads a request's body within the memory budget."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import ExitStack, suppress

from starlette.requests import Request

from stanchion.api.budget import Budget
from stanchion.server.state import SPARE_SHARE, queue_full
from stanchion.types import limits
from stanchion.types.errors import BodyTooLargeError, InvalidRequestError, RequestTimeoutError

FREE_BYTES = 16 << 10  # a body this small never waits; the limit on connections bounds them all
BUFFERED_BYTES = 640 << 10  # the most that is read of a body before it waits
SILENT_SECONDS, TOTAL_SECONDS = 30, 300
SKIPPING_SECONDS = 1  # less than a server that stops waits for its last replies


def check_headers(request: Request) -> None:
    media_type = request.headers.get("content-type", "application/json").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise InvalidRequestError("the Content-Type must be application/json")
    _check_size(int(request.headers.get("content-length", 0)))


async def read_body(request: Request, budget: Budget, client: Hashable, held: ExitStack) -> bytes:
    """Its memory is reserved in `held`.

    While two thirds of the budget are free, a body takes only what has arrived, so that a promise
    of bytes costs nothing. After that it waits for all the rest, so that one can always finish.
    """
    length = int(request.headers.get("content-length", 0))
    budget.check(length)
    body, has_room = bytearray(), False
    arrived = held.enter_context(budget.reserve(0, client=client))
    async for chunk in _chunks(request):
        body += chunk
        _check_size(len(body))
        budget.check(len(body))
        if has_room or len(body) <= FREE_BYTES:
            continue
        if budget.free - len(body) > budget.size * 2 // 3:
            arrived.cover(len(body))
            continue
        most = length or min(limits.MAX_BODY_BYTES, budget.largest)
        rest = held.enter_context(budget.reserve(most - arrived.size, client=client))
        if not rest.granted.is_set() and _is_crowded(budget, client):
            raise queue_full()
        has_room = await rest.granted.wait()
    return bytes(body)


async def skip_body(request: Request) -> None:
    """Closing on an unread body resets the connection, and the client may lose its reply."""
    if "expect" in request.headers:  # it sends none until it is asked
        return
    with suppress(TimeoutError):
        async with asyncio.timeout(SKIPPING_SECONDS):
            async for _ in request.stream():
                pass


def _is_crowded(budget: Budget, client: Hashable) -> bool:
    """As in the queue, there are spare places for clients that have no other body waiting."""
    most = budget.size // BUFFERED_BYTES
    is_first = sum(reservation.client == client for reservation in budget.waiting) == 1
    return len(budget.waiting) > most + (most // SPARE_SHARE if is_first else 0)


async def _chunks(request: Request) -> AsyncIterator[bytes]:
    """Only the time spent waiting for the client counts against it."""
    stream, clock, left = request.stream(), asyncio.get_running_loop().time, float(TOTAL_SECONDS)
    while True:
        start = clock()
        try:
            async with asyncio.timeout(min(SILENT_SECONDS, left)):
                chunk = await anext(stream, None)
        except TimeoutError:
            problem = f"the body took {TOTAL_SECONDS} s, or paused for {SILENT_SECONDS} s"
            raise RequestTimeoutError(problem) from None
        if chunk is None:
            return
        left -= clock() - start
        yield chunk


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        problem = f"the body is larger than the limit of {limits.MAX_BODY_BYTES} bytes"
        raise BodyTooLargeError(problem)
