"""Ranks as child processes of this one."""

import os
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

from stanchion.cluster.child import Child
from stanchion.cluster.group import ALONE, STALL_SECONDS, Deliver, Place, Send, WatchedGroup
from stanchion.cluster.merge import merge_reports
from stanchion.types.worker import Rank
from stanchion.worker import wire

# -P keeps a stray module in the working directory from shadowing the package.
WORKER_COMMAND = (sys.executable, "-P", "-m", "stanchion.worker")
LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
DEFAULTS = {
    # Ranks know each other by address. PyTorch looks up their names only for its logs, which
    # takes seconds where the resolver is out of reach, and then warns that it found none.
    "RES_OPTIONS": "attempts:0",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "OMP_NUM_THREADS": "1",  # or a gather's copies would leave threads spinning on every core
}


def use_interface(name: str) -> dict[str, str]:
    """Without the "=", NCCL and HCCL would take eth1 to mean eth10 too."""
    exact = f"={name}"
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": exact, "HCCL_SOCKET_IFNAME": exact}


class WorkerProcess(WatchedGroup):
    """A process for each rank of the grid, all on this machine."""

    def __init__(
        self,
        command: Sequence[str] = WORKER_COMMAND,
        stall_seconds: float = STALL_SECONDS,
        place: Place = ALONE,
    ) -> None:
        super().__init__(partial(_start_grid, place, command), place.grid.stages, stall_seconds)


def local_ranks(place: Place) -> list[Rank]:
    """Each has a device, or a share of the cores, that no rank of any replica has too."""
    everyone = place.replicas * place.grid.ranks
    return [
        Rank(place.grid, index, device_index=own, host_ranks=everyone, host_index=own)
        for index, own in enumerate(place.host_indices)
    ]


@asynccontextmanager
async def _start_grid(
    place: Place, command: Sequence[str], deliver: Deliver
) -> AsyncIterator[Send]:
    ranks = local_ranks(place)
    if len(ranks) == 1:
        async with Child("the worker", command, deliver, {}) as child:
            yield lambda command: child.send(_for_rank(command, ranks[0]))
        return
    # Bound here, since PyTorch would listen on every interface.
    with socket.create_server((LOOPBACK, 0)) as listener:
        ranks = [replace(rank, meeting_point=listener.getsockname()) for rank in ranks]
        ranks[0] = replace(ranks[0], listener=listener.fileno())
        interfaces = use_interface(LOOPBACK_INTERFACE)
        async with start_ranks(ranks, command, interfaces, deliver) as send:
            yield send


@asynccontextmanager
async def start_ranks(
    ranks: Sequence[Rank], command: Sequence[str], variables: dict[str, str], deliver: Deliver
) -> AsyncIterator[Send]:
    children: list[Child] = []
    environment = variables | {name: os.environ.get(name, v) for name, v in DEFAULTS.items()}

    def send(command: wire.Command) -> None:
        if isinstance(command, wire.Load):
            for rank, child in zip(ranks, children, strict=True):
                child.send(_for_rank(command, rank))
        else:
            frame = wire.frame(command)
            for child in children:
                child.write(frame)

    async with AsyncExitStack() as cleanup:
        for rank, report in zip(ranks, merge_reports(len(ranks), deliver), strict=True):
            descriptors = [] if rank.listener is None else [rank.listener]
            child = Child(f"rank {rank.index}", command, report, environment, descriptors)
            children.append(await cleanup.enter_async_context(child))
        for child in children:
            cleanup.callback(child.kill)  # all at once, or the later ones would cry out
        yield send


def _for_rank(command: wire.Command, rank: Rank) -> wire.Command:
    if isinstance(command, wire.Load):
        return wire.Load(replace(command.config, rank=rank))
    return command
