"""The server's life: listen, load, serve, drain."""

import asyncio
import contextlib
import functools
import logging
import signal
import socket
import ssl
import sys
import time
from collections.abc import Awaitable, Iterator, Sequence
from typing import cast

import prometheus_client
import uvicorn

from stanchion.api.config import ServerConfig
from stanchion.api.service import Service
from stanchion.engine.engine import Engine
from stanchion.server.app import build_app
from stanchion.server.connections import IDLE_SECONDS, Connection, Connections
from stanchion.server.exchange import Recorder
from stanchion.server.heap import Heap
from stanchion.server.listener import trusted_proxies
from stanchion.server.metrics import register_metrics
from stanchion.server.state import ServerState
from stanchion.server.statistics import log_statistics
from stanchion.types.config import EngineConfig

log = logging.getLogger(__name__)

FLUSH_SECONDS = 2  # for the last replies and errors to reach their clients
# libuv accepts one connection from each descriptor in a turn of the loop. With only one, a probe
# behind a crowd would wait for as many turns as there are in it.
LISTENERS = 32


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
    tls: ssl.SSLContext | None,
    tracers: Sequence[Recorder],
) -> int:
    """Serve until a signal or a fatal fault, and return the exit status."""
    sys.setswitchinterval(0.001)  # the loop must not wait long on a thread that is tokenising
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    places = engine_config.seats + config.max_num_queued_reqs
    connections = Connections(places)
    most = connections.most * 3 // 4  # the rest are for probes, and for saying that it is full
    if places > most:
        places = most
        log.warning("The limit on open files (ulimit -n) leaves room for only %d requests", places)
    state = ServerState(places, engine_config.request_memory_bytes)
    heap = Heap(lambda: len(connections.open) + state.open_requests)
    registry = prometheus_client.CollectorRegistry()
    http = HttpServer(
        uvicorn.Config(
            build_app(state, config, registry, [*tracers, heap.record]),
            http=cast(type[Connection], functools.partial(Connection, connections)),
            backlog=socket.SOMAXCONN,
            ssl_context_factory=(lambda *_: tls) if tls else None,
            forwarded_allow_ips=trusted_proxies(),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
    )
    listeners = [listener, *(listener.dup() for _ in range(LISTENERS - 1))]
    serving = asyncio.create_task(http.serve(listeners))
    engine = await starting
    state.attach(Service(engine, config))
    register_metrics(registry, state.service)
    heap.take_over()

    # Until here a signal ends the process at once, since there is nothing to finish.
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    log.info("Ready")
    reporting = asyncio.create_task(log_statistics(state.service, config.log_stats_interval))
    if config.disable_log_stats:
        reporting.cancel()
    signalled = asyncio.create_task(signals.get())
    await asyncio.wait((signalled, engine.stopped, serving), return_when=asyncio.FIRST_COMPLETED)
    if signalled.done():
        await _drain(state, connections, config.shutdown_timeout, signals)
    status = 0 if signalled.done() and engine.failure is None else 1
    signalled.cancel()
    reporting.cancel()
    await engine.stop("the server shut down before the request could finish")
    if status:
        await asyncio.sleep(FLUSH_SECONDS)  # long enough for a probe to see the failure
    http.should_exit = True
    await serving
    return status


async def _drain(
    state: ServerState, connections: Connections, seconds: float, signals: asyncio.Queue[int]
) -> None:
    state.draining = True
    if state.open_requests:
        log.info(
            "Shutting down: %d requests have %g s to finish; signal again to stop now",
            state.open_requests,
            seconds,
        )
    deadline = time.monotonic() + seconds
    while signals.empty() and time.monotonic() < deadline:
        if not state.open_requests and not connections.has_unsent_bytes:
            return
        await asyncio.sleep(0.05)
