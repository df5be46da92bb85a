"""Ranks on a Ray cluster.

Ray's driver runs in a child process, which looks to the engine like one worker. Ray ends a driver
whose node or control store is lost, and that must not be the server. Killing the driver also
gives back all that it held on the cluster, so a restart needs no other cleaning up.
"""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from stanchion.cluster.child import Child
from stanchion.cluster.group import STALL_SECONDS, Deliver, Send, WatchedGroup
from stanchion.types.config import Grid

DRIVER_COMMAND = (sys.executable, "-P", "-m", "stanchion.cluster.ray.driver")


class RayWorkers(WatchedGroup):
    def __init__(self, grid: Grid, stall_seconds: float = STALL_SECONDS) -> None:
        super().__init__(partial(_start_driver, grid), grid.stages, stall_seconds)


@asynccontextmanager
async def _start_driver(grid: Grid, deliver: Deliver) -> AsyncIterator[Send]:
    command = (*DRIVER_COMMAND, str(grid.tensor_size), str(grid.stages))
    async with Child("Ray's driver", command, deliver, _driver_environment()) as child:
        yield child.send


def cluster_address() -> str | None:
    """The cluster to join. With none, the driver starts its own."""
    address = os.environ.get("RAY_ADDRESS", "")
    return None if address in ("", "local") else address


def _driver_environment() -> dict[str, str]:
    """Ray reads these when it is imported."""
    environment = {"RAY_USAGE_STATS_ENABLED": "0"}
    if cluster_address() is None:
        # Whatever its name says, this is Ray's switch for staying on loopback on any system.
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return environment
