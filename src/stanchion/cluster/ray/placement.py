"""Joins or starts a Ray cluster, and reserves a place on it for each stage."""

import logging
import socket
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import urlsplit

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from stanchion.cluster.group import Place
from stanchion.cluster.ray import cluster_address
from stanchion.types.errors import StartupError
from stanchion.types.worker import Grid, Rank, WorkerConfig

RESOURCES = {"cuda": "GPU", "npu": "NPU"}  # Ray's names for accelerators
CONNECT_SECONDS = 5
# Long enough for Ray to take back what the last driver held, and to notice a dead node.
RESERVE_SECONDS = 30
SMALLEST_OBJECT_STORE = 80 << 20  # only commands go through it

Options = dict[str, Any]  # of one stage's actor


class Node(NamedTuple):
    id: str
    address: str
    resources: Mapping[str, float]


class Neighbours(NamedTuple):
    """The hosts of other replicas' stages, whose cores and memory a stage may share."""

    before: Sequence[str] = ()
    after: Sequence[str] = ()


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


def live_nodes() -> list[Node]:
    """In an order that every replica's driver agrees on."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    alive = (node for node in nodes if node["Alive"])
    return sorted(Node(n["NodeID"], n["NodeManagerAddress"], n["Resources"]) for n in alive)


def choose_device(config: WorkerConfig, nodes: Sequence[Node]) -> str:
    if config.device != "auto" or config.backend == "native":
        return "cpu" if config.device == "auto" else config.device
    offered = {name for node in nodes for name, amount in node.resources.items() if amount}
    return next((kind for kind, name in RESOURCES.items() if name in offered), "cpu")


def spread(place: Place, nodes: Sequence[Node]) -> tuple[list[Options], Neighbours]:
    """The stages of all replicas take the nodes in turn, and reserve no cores."""
    usable, stages = [node for node in nodes if node.resources.get("CPU")], place.grid.stages
    if not usable:
        raise StartupError("no node of the Ray cluster has a CPU to offer")
    homes = [usable[stage % len(usable)] for stage in range(place.replicas * stages)]
    own = slice(place.replica * stages, (place.replica + 1) * stages)
    # Soft, since Ray goes on listing a dead node for some seconds.
    strategies = (NodeAffinitySchedulingStrategy(node.id, soft=True) for node in homes[own])
    hosts = [node.address for node in homes]
    neighbours = Neighbours(hosts[: own.start], hosts[own.stop :])
    # Ray ignores a soft affinity, and picks any node, for an actor that asks for no resource.
    return [{"scheduling_strategy": each, "memory": 1 << 20} for each in strategies], neighbours


def stage_bundle(grid: Grid, device: str, nodes: Sequence[Node]) -> dict[str, float]:
    """What one stage needs. A bundle is never split, so its tensor group is on one node."""
    name = RESOURCES[device]
    counts = sorted((int(node.resources.get(name, 0)) for node in nodes), reverse=True)
    if sum(count // grid.tensor_size for count in counts) < grid.stages:
        advice = "" if cluster_address() else " (it is private: set RAY_ADDRESS to join your own)"
        raise StartupError(
            f"--tensor-parallel-size {grid.tensor_size} --pipeline-parallel-size {grid.stages} "
            f"needs {grid.ranks} {name}s, with each {grid.tensor_size} on one node; "
            f"the Ray cluster's nodes have {', '.join(map(str, counts))}{advice}"
        )
    return {name: grid.tensor_size}


def reserve(grid: Grid, device: str, nodes: Sequence[Node]) -> list[Options]:
    """Accelerators for one replica, as close together as they can be."""
    bundle, name = stage_bundle(grid, device, nodes), RESOURCES[device]
    group = placement_group([bundle] * grid.stages, "PACK")
    if not group.wait(RESERVE_SECONDS):
        raise StartupError(
            f"the Ray cluster's {name}s are in use: each replica needs {grid.ranks}, "
            f"and {ray.available_resources().get(name, 0):g} are free"
        )
    held = {"num_gpus": grid.tensor_size} if name == "GPU" else {"resources": bundle}
    strategies = (PlacementGroupSchedulingStrategy(group, stage) for stage in range(grid.stages))
    return [{"scheduling_strategy": strategy, **held} for strategy in strategies]


def stage_ranks(
    grid: Grid, hosts: Sequence[str], meeting_point: tuple[str, int], neighbours: Neighbours
) -> list[list[Rank]]:
    """From the host of each stage. A stage's ranks see only the devices of its own bundle."""
    size, earlier = grid.tensor_size, len(neighbours.before)
    everyone = [*neighbours.before, *hosts, *neighbours.after]
    return [
        [
            Rank(
                grid,
                index=stage * size + shard,
                device_index=shard,
                host_ranks=everyone.count(host) * size,
                host_index=everyone[: earlier + stage].count(host) * size + shard,
                meeting_point=meeting_point,
            )
            for shard in range(size)
        ]
        for stage, host in enumerate(hosts)
    ]
