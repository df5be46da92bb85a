"""A real Ray cluster on loopback, started by the commands that the docs give.

`python -m tests.support.ray_cluster` stands in for `ray`.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from tests.support.server import ROOT, eventually

RAY = (sys.executable, "-m", "tests.support.ray_cluster")
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    # Read by the head. A dead node is then noticed in seconds.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
}


class Node:
    def __init__(self, log_path, environment, arguments):
        command = [*RAY, *arguments, "--block", "--node-ip-address=127.0.0.1", "--num-cpus=1"]
        command += ["--object-store-memory=80000000", "--min-worker-port=0", "--max-worker-port=0"]
        self._log_path = log_path
        with log_path.open("w") as log:
            environment = os.environ | environment | {"PYTHONUNBUFFERED": "1"}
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


def documented_commands(address):
    """The arguments of each, with our address in place of the docs'."""
    lines = re.findall(r"^ray ([^#\n]*)", (ROOT / "docs/parallelism.md").read_text(), re.MULTILINE)
    ours = {"--address": address, "--port": address.partition(":")[2]}

    def placed(word):
        flag = word.partition("=")[0]
        return f"{flag}={ours[flag]}" if flag in ours else word

    commands = [list(map(placed, line.split())) for line in lines]
    assert f"--address={address}" in commands[-1]
    return commands


@contextmanager
def two_nodes():
    """The head, the other node, and the environment in which a server joins them."""
    with ExitStack() as cleanup:
        # Not pytest's folder, whose path is too long for a Unix socket.
        folder, port = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), free_port()
        address, nodes = f"127.0.0.1:{port}", []
        environment = ENVIRONMENT | {"HOME": str(folder)}  # where Ray keeps the cluster's token
        make_token, head, other = documented_commands(address)
        assert "--include-dashboard=false" in head
        assert all("--disable-usage-stats" in node for node in (head, other))
        quiet = {"cwd": ROOT, "env": os.environ | environment, "capture_output": True}
        subprocess.run([*RAY, *make_token], check=True, **quiet)
        for arguments in ([*head, f"--temp-dir={folder}"], other):
            nodes.append(Node(folder / f"node{len(nodes)}.log", environment, arguments))
            cleanup.callback(nodes[-1].kill)
            eventually(nodes[-1].is_up, 120)
        yield *nodes, environment | {"RAY_ADDRESS": address}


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
