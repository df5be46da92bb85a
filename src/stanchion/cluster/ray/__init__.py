"""Ranks on a Ray cluster.

Ray's driver runs in a child process, which looks to the engine like one worker. Ray ends a driver
whose node or control store is lost, and that must not be the server. Killing the driver also
gives back all that it held on the cluster, so a restart needs no other cleaning up. Each replica
has a driver of its own, so that it is lost and placed again alone.
"""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from stanchion.cluster.child import Child
from stanchion.cluster.group import STALL_SECONDS, Deliver, Place, Send, WatchedGroup

DRIVER_COMMAND = (sys.executable, "-P", "-m", "stanchion.cluster.ray.driver")
VISIBLE_DEVICES = {"GPU": "CUDA_VISIBLE_DEVICES", "NPU": "ASCEND_RT_VISIBLE_DEVICES"}


class RayWorkers(WatchedGroup):
    def __init__(self, place: Place, stall_seconds: float = STALL_SECONDS) -> None:
        super().__init__(partial(_start_driver, place), place.grid.stages, stall_seconds)


@asynccontextmanager
async def _start_driver(place: Place, deliver: Deliver) -> AsyncIterator[Send]:
    numbers = place.grid.tensor_size, place.grid.stages, place.replica, place.replicas
    command = (*DRIVER_COMMAND, *map(str, numbers))
    async with Child("Ray's driver", command, deliver, driver_environment(place)) as child:
        yield child.send


def cluster_address() -> str | None:
    """The cluster to join. With none, the driver starts its own."""
    address = os.environ.get("RAY_ADDRESS", "")
    return None if address in ("", "local") else address


def driver_environment(place: Place) -> dict[str, str]:
    """Ray reads these when it is imported."""
    environment = {"RAY_USAGE_STATS_ENABLED": "0"}
    if cluster_address() is None:
        # Whatever its name says, this is Ray's switch for staying on loopback on any system.
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Or Ray's workers would leave the driver's process group, and outlive it by a minute.
        environment["RAY_process_group_cleanup_enabled"] = "0"
        # Each replica has a Ray of its own, which would hand out the same first devices.
        for variable in VISIBLE_DEVICES.values() if place.replicas > 1 else ():
            environment[variable] = _own_devices(place, os.environ.get(variable))
    return environment


def _own_devices(place: Place, visible: str | None) -> str:
    own = place.host_indices
    return ",".join(map(str, own) if visible is None else visible.split(",")[own.start : own.stop])
