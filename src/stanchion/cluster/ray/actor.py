"""The Ray actor of one stage, whose ranks are its child processes."""

import asyncio
import importlib
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import TypeVar

import ray

from stanchion.cluster.process import (
    LOOPBACK,
    LOOPBACK_INTERFACE,
    WORKER_COMMAND,
    start_ranks,
    use_interface,
)
from stanchion.cluster.ray import VISIBLE_DEVICES
from stanchion.types.worker import Rank
from stanchion.worker import wire
from stanchion.worker.lifetime import die_with_parent

T = TypeVar("T")


class StageActor:
    def __init__(self) -> None:
        die_with_parent()  # once its Ray is gone, it would hold its ranks' memory for a minute
        self._reports: asyncio.Queue[wire.Report] = asyncio.Queue()
        self._resources = AsyncExitStack()  # held until Ray ends this process, and so its children

    async def address(self) -> str:
        return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]

    async def listen(self, address: str) -> int:
        """Open the ranks' meeting point, and return its port."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        return int(self._listener.getsockname()[1])

    async def start(self, ranks: list[Rank], address: str) -> None:
        if ranks[0].index == 0:
            ranks[0] = replace(ranks[0], listener=self._listener.fileno())
        reserved = ray.get_runtime_context().get_accelerator_ids()
        variables = _interfaces(address) | visible_devices(reserved)
        started = start_ranks(ranks, WORKER_COMMAND, variables, self._reports.put_nowait)
        self._send = await self._resources.enter_async_context(started)

    async def send(self, commands: list[bytes]) -> None:
        for command in commands:
            self._send(wire.decode_command(command))

    async def reports(self) -> list[bytes]:
        return [wire.encode(report) for report in await take_all(self._reports)]


def visible_devices(reserved: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Ray sets these itself, but not on a node that has RAY_EXPERIMENTAL_NOSET_* for them."""
    held = {variable: reserved.get(resource) for resource, variable in VISIBLE_DEVICES.items()}
    return {variable: ",".join(ids) for variable, ids in held.items() if ids}


def _interfaces(address: str) -> dict[str, str]:
    """Ranks talk on the interface that Ray uses, unless the node's environment names another."""
    if address == LOOPBACK:
        return use_interface(LOOPBACK_INTERFACE)
    psutil = importlib.import_module("psutil")  # importing Ray puts its own copy on the path
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return {key: os.environ.get(key, value) for key, value in use_interface(name).items()}
    return {}


async def take_all(queue: asyncio.Queue[T]) -> list[T]:
    """Waits for one item, and takes any others with it."""
    return [await queue.get()] + [queue.get_nowait() for _ in range(queue.qsize())]
