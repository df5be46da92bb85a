"""`stanchion serve`."""

import signal
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import uvloop

from stanchion.cli.flags import SERVER_FLAGS
from stanchion.cli.settings import Settings
from stanchion.cluster.group import WorkerGroup
from stanchion.engine.launch import launch, resolve
from stanchion.server.listener import listen, tls_context
from stanchion.types.errors import StartupError

if TYPE_CHECKING:
    from stanchion.server.exchange import Recorder


def read_settings(arguments: Sequence[str]) -> Settings:
    return Settings.read("serve MODEL [flags]", SERVER_FLAGS, arguments)


def main(arguments: Sequence[str], workers: Sequence[WorkerGroup] = ()) -> int:
    settings = read_settings(arguments)
    engine_config, config = settings.engine, settings.server
    tls, tracers = tls_context(config), _tracers(config.otlp_traces_endpoint)
    if settings.values.get("dry_run"):
        from stanchion.cli.dry_run import describe

        print(describe(settings))
        return 0
    settings.log_notices()
    listener = listen(config)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a download's threads would outlast an exception

    from stanchion.server.lifecycle import serve  # slow to import, and --help has no need of it

    starting = launch(engine_config, workers, partial(resolve, engine_config, settings.parsers))
    return uvloop.run(serve(listener, starting, engine_config, config, tls, tracers))


def _tracers(endpoint: str | None) -> list["Recorder"]:
    if not endpoint:
        return []
    try:
        from stanchion.server.traces import Traces
    except ModuleNotFoundError as error:
        problem = f"--otlp-traces-endpoint needs {error.name}: install Stanchion's otel extra"
        raise StartupError(problem) from None
    return [Traces(endpoint).record]
