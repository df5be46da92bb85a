"""`stanchion serve`."""

import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Sequence

import uvloop

from stanchion.cli.flags import SERVER_FLAGS
from stanchion.cli.settings import Settings
from stanchion.cluster.group import WorkerGroup
from stanchion.launch import launch
from stanchion.types.errors import StartupError

log = logging.getLogger(__name__)

BACKLOG = 4096


def read_settings(arguments: Sequence[str]) -> Settings:
    return Settings.read("serve MODEL [flags]", SERVER_FLAGS, arguments)


def main(arguments: Sequence[str], workers: WorkerGroup | None = None) -> int:
    settings = read_settings(arguments)
    engine_config, config = settings.engine, settings.server
    if settings.values.get("dry_run"):
        from stanchion.cli.dry_run import describe

        print(describe(settings))
        return 0
    settings.log_notices()
    listener = _listen(config.host, config.port)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a download's threads would outlast an exception

    from stanchion.server.lifecycle import serve  # slow to import, and --help has no need of it

    return uvloop.run(serve(listener, launch(engine_config, workers), engine_config, config))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, OverflowError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else error
        raise StartupError(f"cannot listen on {host}, port {port}: {cause}") from None
    address, port = listener.getsockname()[:2]
    is_local = ipaddress.ip_address(address).is_loopback
    log.info(
        "Listening on http://%s:%d%s",
        f"[{address}]" if family == socket.AF_INET6 else address,
        port,
        " (this machine only; --host 0.0.0.0 opens it to others)" if is_local else "",
    )
    return listener
