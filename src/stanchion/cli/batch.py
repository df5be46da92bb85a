"""`stanchion run-batch`: answers a file in OpenAI's batch format with the server's routes."""

import asyncio
import itertools
import logging
import signal
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import uvloop
from tqdm import tqdm

from stanchion.cli.batch_files import Line, Output, open_output, read_lines
from stanchion.cli.parsing import Flag
from stanchion.cli.settings import Settings
from stanchion.engine.fingerprint import digest
from stanchion.launch import launch
from stanchion.server.app import POST_ROUTES
from stanchion.server.body import parse_json
from stanchion.server.errors import error_body
from stanchion.server.exchange import Exchange, Json
from stanchion.server.frontend import Frontend
from stanchion.server.transport import contain, wording_bytes
from stanchion.types import checks, limits
from stanchion.types.errors import BodyTooLargeError, StartupError, UnavailableError

log = logging.getLogger(__name__)

USAGE = "run-batch -i IN.jsonl -o OUT.jsonl --model MODEL [flags]"
FLAGS = [
    Flag("input-file", Path, "one request a line", ("-i",)),
    Flag("output-file", Path, "one result a line; an unfinished one is resumed", ("-o",)),
]

# Lines are read ahead of the oldest unfinished one, so that it does not leave the engine idle.
LINES_PER_SEAT = 4
READ_AHEAD_BYTES = 64 << 20


def main(arguments: Sequence[str]) -> int:
    settings = Settings.read(USAGE, FLAGS, arguments)
    if not {"input_file", "output_file"} <= settings.values.keys():
        raise StartupError(f"name both files: stanchion {USAGE}")
    settings.log_notices()
    source, target = settings.values["input_file"], settings.values["output_file"]
    job = f"{settings.engine.model} {settings.engine.seed}"
    lines = read_lines(source, job)
    first = next(lines, None)
    if first is None:
        raise StartupError(f"{source} holds no requests")
    if first.content == b"[":
        raise StartupError(
            f"{source} is a JSON array; give one request a line, as `jq -c .[]` does"
        )
    lines = itertools.chain([first], lines)
    total = sum(1 for _ in read_lines(source, job)) if source.is_file() else None
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # there is nothing to save that is not saved
    with open_output(target) as output:
        output.resume(lines)
        if output.rows:
            log.info("Resuming: %s already has %d results", target, output.rows)
        if output.rows != total:
            uvloop.run(_run(settings, lines, output, total))
    log.info("%s has %d results, of which %d are errors", target, output.rows, output.failures)
    return 0


async def _run(
    settings: Settings, lines: Iterator[Line], output: Output, total: int | None
) -> None:
    frontend = Frontend(settings.engine, settings.server)
    frontend.attach(await launch(settings.engine))
    most_lines = LINES_PER_SEAT * settings.engine.max_num_seqs
    window: deque[tuple[int, asyncio.Task[bytes]]] = deque()
    held_bytes = 0
    try:
        with tqdm(total=total, initial=output.rows, unit="request", mininterval=1) as progress:
            while True:
                has_room = len(window) < most_lines and held_bytes < READ_AHEAD_BYTES
                if has_room and (line := next(lines, None)):
                    window.append((len(line.content), asyncio.create_task(_row(frontend, line))))
                    held_bytes += len(line.content)
                elif window:
                    size, task = window.popleft()
                    output.append(await task)
                    held_bytes -= size
                    progress.update()
                else:
                    return
    except UnavailableError as error:
        raise StartupError(f"{error}; the same command resumes the job") from None
    finally:
        for _, task in window:
            task.cancel()
        await asyncio.gather(*(task for _, task in window), return_exceptions=True)
        await frontend.engine.stop()


async def _row(frontend: Frontend, line: Line) -> bytes:
    """Raises UnavailableError, which is the engine's fault and so earns the line no error row."""
    custom_id, status, problem = None, 200, None
    try:
        if len(line.content) > limits.MAX_BODY_BYTES:
            raise BodyTooLargeError(f"the line is longer than {limits.MAX_BODY_BYTES} bytes")
        fields = await frontend.offload(len(line.content), lambda: parse_json(line.content, "line"))
        given = fields.get("custom_id")
        custom_id = given if type(given) is int else checks.text("custom_id", given)
        # Encoded here, so that a reply that cannot be written fails its own line.
        body: object = msgspec.Raw(msgspec.json.encode(await _answer(frontend, line, fields)))
    except UnavailableError:
        raise
    except Exception as error:
        failure = contain(error)
        worded = error_body(failure)
        status, body = failure.status, worded
        message = f"line {line.number}: {worded['error']['message']}"
        problem = {"code": failure.kind, "message": message, "line": line.number}
    response = {"status_code": status, "request_id": line.key, "body": body}
    return Output.encode(line, custom_id, response, problem)


async def _answer(frontend: Frontend, line: Line, fields: Json) -> Json:
    url, body = fields.get("url"), fields.get("body")
    if not isinstance(url, str) or url not in POST_ROUTES:
        raise checks.refuse("url", f"one of {', '.join(POST_ROUTES)}", url)
    if str(fields.get("method") or "POST").upper() != "POST":
        raise checks.refuse("method", "POST", fields["method"])
    if not isinstance(body, dict):
        raise checks.refuse("body", "an object", body)

    def prepare() -> Exchange | Json:
        request = body | {"stream": None, "stream_options": None}
        # From the line, so that a job gives the same results however often it is interrupted.
        if request.get("seed") in (None, -1):
            request["seed"] = int(digest(frontend.engine.config.seed, line.place, body)[:15], 16)
        return POST_ROUTES[url](frontend, request, line.key)

    exchange = await frontend.offload(len(line.content), prepare)
    if not isinstance(exchange, Exchange):
        return exchange
    await frontend.compile_grammar(exchange.jobs)
    with frontend.engine.submit(exchange.jobs) as reply:
        choices = await reply.choices()
    return await frontend.offload(sum(map(wording_bytes, choices)), lambda: exchange.whole(choices))
