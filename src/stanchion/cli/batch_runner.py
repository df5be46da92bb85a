"""Keeps the engine full with a batch job's lines, and writes their rows in order."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import aclosing
from pathlib import Path
from typing import NamedTuple

import msgspec
from tqdm import tqdm

from stanchion.api.answer import Answer, Arrival
from stanchion.api.body import parse_json
from stanchion.api.encoding import Json
from stanchion.api.errors import contain, error_body
from stanchion.api.routes import ROUTES, Route
from stanchion.api.service import Service
from stanchion.checkpoint.identity import digest
from stanchion.cli.batch_input import Line
from stanchion.cli.batch_output import Output, Row
from stanchion.cli.settings import Settings
from stanchion.engine.launch import Resolved, launch
from stanchion.types import checks, limits
from stanchion.types.errors import BodyTooLargeError, CommandError, RequestError, UnavailableError

# Lines are read ahead of the oldest unfinished one, so that it does not leave the engine idle.
CHOICES_PER_SEAT = 4


class Kept(NamedTuple):
    """A row to copy from an earlier output."""

    row: Row
    path: Path


class Started:
    """A line on its way to a row. An UnavailableError is the engine's fault, and earns it none."""

    def __init__(self, service: Service, line: Line) -> None:
        self.choices = 1
        self._line, self._seed = line, service.engine.config.seed
        self._custom_id: object = None
        self._error: RequestError | None = None
        self._answer = Answer(service, Arrival(line.content, self._read, line.key))

    async def start(self) -> None:
        """Returns once the line has its memory."""
        try:
            await self._answer.admit()
            responder, _ = await self._answer.start()
            self.choices = max(1, sum(job.params.n for job in responder.jobs))
        except UnavailableError:
            raise
        except Exception as error:
            self._error = contain(error)

    async def write(self, output: Output, weights: str) -> None:
        with self._answer:
            try:
                if self._error is None:
                    return await self._write_reply(output, weights)
            except (UnavailableError, CommandError):
                raise
            except Exception as error:
                self._error = contain(error)
                output.drop_rest()
        body, number = error_body(self._error), self._line.number
        message = f"line {number}: {body['error']['message']}"
        head = output.begin_row(self._line, weights, self._custom_id, self._error.status)
        problem = {"code": self._error.kind, "message": message, "line": number}
        return output.end_row(head + msgspec.json.encode(body), problem)

    async def _write_reply(self, output: Output, weights: str) -> None:
        head = output.begin_row(self._line, weights, self._custom_id, 200)
        async with aclosing(self._answer.chunks()) as chunks:
            async for chunk in chunks:
                (output.end_row if chunk.is_last else output.write)(head + chunk.data)
                head = b""

    def _read(self, content: bytes) -> tuple[Route, Json]:
        if len(content) > limits.MAX_BODY_BYTES:
            raise BodyTooLargeError(f"the line is longer than {limits.MAX_BODY_BYTES} bytes")
        fields = parse_json(content, "line")
        given, url, body = fields.get("custom_id"), fields.get("url"), fields.get("body")
        self._custom_id = given if type(given) is int else checks.text("custom_id", given)
        if not isinstance(url, str) or url not in ROUTES:
            raise checks.refuse("url", f"one of {', '.join(ROUTES)}", url)
        if str(fields.get("method") or "POST").upper() != "POST":
            raise checks.refuse("method", "POST", fields["method"])
        if not isinstance(body, dict):
            raise checks.refuse("body", "an object", body)
        request = body | {"stream": None, "stream_options": None}
        # From the line, so that a job gives the same results however often it is interrupted.
        if request.get("seed") in (None, -1):
            request["seed"] = int(digest(self._seed, self._line.place, body)[:15], 16)
        return ROUTES[url], request


class Window:
    """The lines between the reader and the writer.

    They take their memory in order. Otherwise finished rows could fill the budget while the one
    that must be written first waits for it.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._room = CHOICES_PER_SEAT * service.engine.config.seats
        self._items: asyncio.Queue[Started | Kept | None] = asyncio.Queue(self._room)
        self._written = asyncio.Event()

    async def read(self, items: Iterator[Line | Kept]) -> None:
        for item in items:
            if isinstance(item, Kept):
                await self._items.put(item)
                continue
            while self._room <= 0:
                self._written.clear()
                await self._written.wait()
            started = Started(self._service, item)
            await started.start()
            self._room -= started.choices
            await self._items.put(started)
        await self._items.put(None)

    async def write(self, output: Output, weights: str, total: int | None) -> None:
        with tqdm(total=total, initial=output.rows, unit="request", mininterval=1) as progress:
            while (item := await self._items.get()) is not None:
                if isinstance(item, Kept):
                    output.copy(*item)
                else:
                    await item.write(output, weights)
                    self._room += item.choices
                    self._written.set()
                progress.update()


async def run_lines(
    settings: Settings,
    resolved: Resolved,
    weights: str,
    items: Iterator[Line | Kept],
    output: Output,
    total: int | None,
    on_start: Callable[[], None],
) -> None:
    service = Service(await launch(settings.engine, find=lambda: resolved), settings.server)
    window = Window(service)
    try:
        on_start()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(window.read(items))
            tasks.create_task(window.write(output, weights, total))
    except ExceptionGroup as group:
        error = group.exceptions[0]
        if isinstance(error, UnavailableError):
            raise CommandError(f"{error}; the same command resumes the job") from None
        raise error from None
    finally:
        await service.engine.stop()
