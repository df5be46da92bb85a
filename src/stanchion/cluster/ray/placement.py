"""Joins or starts a Ray cluster, and reserves a place on it for each stage."""

import logging
import socket
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from unittest import mock
from urllib.parse import urlsplit

import ray
from ray.util.placement_group import PlacementGroup, placement_group

from stanchion.cluster.ray import cluster_address
from stanchion.types.config import Grid, Rank, WorkerConfig
from stanchion.types.errors import StartupError

RESOURCES = {"cuda": "GPU", "npu": "NPU"}  # Ray's names for accelerators
CPU_TOKEN = 0.01  # CPU ranks may share cores, so a stage asks only for a node that has some
CONNECT_SECONDS = 5
# Long enough for Ray to take back what the last driver held, and to notice a dead node.
RESERVE_SECONDS = 30
SMALLEST_OBJECT_STORE = 80 << 20  # only commands go through it


def connect() -> None:
    if address := cluster_address():
        _check_reachable(address)
        ray.init(address, logging_level=logging.ERROR)
        return
    with without_dashboard():
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=SMALLEST_OBJECT_STORE,
            logging_level=logging.ERROR,
        )


def without_dashboard() -> AbstractContextManager[object]:
    """Ray starts the dashboard's process even when the dashboard and usage reports are both off,
    and that process asks the clouds' metadata services where it is. There is no option for it.
    """
    return mock.patch("ray._private.node.Node.start_api_server")


def _check_reachable(address: str) -> None:
    """Ray would try for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or parts.port is None:
            raise ValueError("it must be HOST:PORT, or auto")
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise StartupError(f"no Ray cluster answers at RAY_ADDRESS {address}: {error}") from None


def live_nodes() -> list[Mapping[str, float]]:
    """The resources of each."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return [node["Resources"] for node in nodes if node["Alive"]]


def choose_device(config: WorkerConfig, nodes: Sequence[Mapping[str, float]]) -> str:
    if config.device != "auto" or config.backend == "native":
        return "cpu" if config.device == "auto" else config.device
    present = (kind for kind, name in RESOURCES.items() if any(node.get(name) for node in nodes))
    return next(present, "cpu")


def stage_bundle(grid: Grid, device: str, nodes: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """What one stage needs. A bundle is never split, so its tensor group is on one node."""
    if device not in RESOURCES:
        if not any(node.get("CPU") for node in nodes):
            raise StartupError("no node of the Ray cluster has a CPU to offer")
        return {"CPU": CPU_TOKEN}
    name = RESOURCES[device]
    counts = sorted((int(node.get(name, 0)) for node in nodes), reverse=True)
    if sum(count // grid.tensor_size for count in counts) < grid.stages:
        raise StartupError(
            f"--tensor-parallel-size {grid.tensor_size} --pipeline-parallel-size {grid.stages} "
            f"needs {grid.ranks} {name}s, with each {grid.tensor_size} on one node; "
            f"the Ray cluster's nodes have {', '.join(map(str, counts))}"
        )
    return {name: grid.tensor_size}


def reserve(bundle: dict[str, float], stages: int) -> PlacementGroup:
    # Stages on CPUs are better off with a node each. Accelerators are better off close together.
    strategy = "SPREAD" if "CPU" in bundle else "PACK"
    group: PlacementGroup = placement_group([bundle] * stages, strategy)
    if not group.wait(RESERVE_SECONDS):
        ((name, amount),) = bundle.items()
        raise StartupError(
            f"the Ray cluster's {name}s are in use: {stages * amount:g} are needed, "
            f"and {ray.available_resources().get(name, 0):g} are free"
        )
    return group


def stage_ranks(
    grid: Grid, hosts: Sequence[str], meeting_point: tuple[str, int]
) -> list[list[Rank]]:
    """From the host of each stage. Ray shows an actor only the devices of its own bundle."""
    size = grid.tensor_size
    return [
        [
            Rank(
                grid,
                index=stage * size + shard,
                device_index=shard,
                host_ranks=hosts.count(host) * size,
                host_index=hosts[:stage].count(host) * size + shard,
                meeting_point=meeting_point,
            )
            for shard in range(size)
        ]
        for stage, host in enumerate(hosts)
    ]
