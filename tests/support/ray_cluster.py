"""A real Ray cluster on loopback. `python -m tests.support.ray_cluster start ...` runs one node."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from tests.support.server import ROOT, eventually

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    # Read by the head. A dead node is then noticed in seconds.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
}


class Node:
    def __init__(self, log_path, *flags):
        command = [sys.executable, "-m", "tests.support.ray_cluster", "start", "--block", *flags]
        command += ["--node-ip-address=127.0.0.1", "--num-cpus=1", "--disable-usage-stats"]
        command += ["--object-store-memory=80000000", "--min-worker-port=0", "--max-worker-port=0"]
        self._log_path = log_path
        with log_path.open("w") as log:
            environment = os.environ | ENVIRONMENT | {"PYTHONUNBUFFERED": "1"}
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=ROOT, env=environment
            )

    def is_up(self):
        assert self._process.poll() is None, self._log_path.read_text()
        return "Ray runtime started" in self._log_path.read_text()

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def ranks(self):
        def is_rank(process):
            with suppress(psutil.NoSuchProcess):
                return "stanchion.worker" in process.cmdline()

        return list(filter(is_rank, self.processes()))

    def kill(self):
        """As a power cut would: nothing gets to say goodbye."""
        if self._process.poll() is None:
            for process in [*self.processes(), self._process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def two_nodes():
    """The head, the other node, and the environment in which a server joins them."""
    with ExitStack() as cleanup:
        # Not pytest's folder, whose path is too long for a Unix socket.
        folder, port = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), free_port()
        address, nodes = f"127.0.0.1:{port}", []
        head = ("--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}")
        for flags in (head, (f"--address={address}",)):
            nodes.append(Node(folder / f"node{len(nodes)}.log", *flags))
            cleanup.callback(nodes[-1].kill)
            eventually(nodes[-1].is_up, 120)
        yield *nodes, ENVIRONMENT | {"RAY_ADDRESS": address}


if __name__ == "__main__":
    from ray.scripts.scripts import main

    from stanchion.cluster.ray.placement import without_dashboard

    # Ray lets no node join a cluster that is kept on loopback. Let this one, and keep it there.
    with (
        mock.patch("ray._private.services.node_ip_address_from_perspective", lambda _: "127.0.0.1"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
        without_dashboard(),
    ):
        main()
