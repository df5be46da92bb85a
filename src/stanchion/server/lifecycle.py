"""The server's life: listen, load, serve, drain."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Iterator

import prometheus_client
import uvicorn

from stanchion.engine.engine import Engine
from stanchion.server.app import build_app
from stanchion.server.config import ServerConfig
from stanchion.server.frontend import Frontend
from stanchion.server.metrics import register_metrics
from stanchion.server.statistics import log_statistics
from stanchion.types.config import EngineConfig

log = logging.getLogger(__name__)

FLUSH_SECONDS = 2  # for the last replies and errors to reach their clients
KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies idle, so they never race a close


class HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close the port at once, and the probes must answer during a drain."""
        yield


async def serve(
    listener: socket.socket,
    starting: Awaitable[Engine],
    engine_config: EngineConfig,
    config: ServerConfig,
) -> int:
    """Serve until a signal or a fatal fault, and return the exit status."""
    sys.setswitchinterval(0.001)  # the loop must not wait long on a thread that is tokenising
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    frontend, registry = Frontend(engine_config, config), prometheus_client.CollectorRegistry()
    http = HttpServer(
        uvicorn.Config(
            build_app(frontend, config, registry),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
    )
    serving = asyncio.create_task(http.serve([listener]))
    engine = await starting
    register_metrics(registry, engine, frontend.model_names[0])
    frontend.attach(engine)
    gc.freeze()  # or each full collection would walk all that start-up left behind

    # Until here a signal ends the process at once, since there is nothing to finish.
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    log.info("Ready")
    reporting = asyncio.create_task(log_statistics(engine, config.log_stats_interval))
    if config.disable_log_stats:
        reporting.cancel()
    signalled = asyncio.create_task(signals.get())
    await asyncio.wait((signalled, engine.stopped, serving), return_when=asyncio.FIRST_COMPLETED)
    if signalled.done():
        await _drain(frontend, config.shutdown_timeout, signals)
    status = 0 if signalled.done() and engine.failure is None else 1
    signalled.cancel()
    reporting.cancel()
    await engine.stop("the server shut down before the request could finish")
    if status:
        await asyncio.sleep(FLUSH_SECONDS)  # long enough for a probe to see the failure
    http.should_exit = True
    await serving
    return status


async def _drain(frontend: Frontend, seconds: float, signals: asyncio.Queue[int]) -> None:
    frontend.draining = True
    if frontend.open_requests:
        log.info(
            "Shutting down: %d requests have %g s to finish; signal again to stop now",
            frontend.open_requests,
            seconds,
        )
    deadline = time.monotonic() + seconds
    while frontend.open_requests and signals.empty() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
