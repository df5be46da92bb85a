"""The process that drives Ray: it places the stages, then passes messages to and from them."""

import asyncio
import contextlib
import importlib.metadata
import socket
import sys
import traceback
from dataclasses import replace
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from stanchion.cluster.child import read_body
from stanchion.cluster.group import Deliver, Place
from stanchion.cluster.merge import merge_reports
from stanchion.cluster.process import LOOPBACK
from stanchion.cluster.ray import placement
from stanchion.cluster.ray.actor import StageActor, take_all
from stanchion.types.errors import StartupError, one_line
from stanchion.types.worker import Grid, WorkerConfig
from stanchion.worker import wire
from stanchion.worker.lifetime import die_with_parent

PLACING_SECONDS = 180  # for which placing counts as progress


class Stage(NamedTuple):
    actor: Any
    host: str


def start_stages(place: Place, config: WorkerConfig) -> tuple[list[Stage], str]:
    """The stages, with their ranks started, and the kind of device that they hold."""
    placement.connect()
    nodes = placement.live_nodes()
    device = placement.choose_device(config, nodes)
    if device in placement.RESOURCES:
        options, neighbours = placement.reserve(place.grid, device, nodes), placement.Neighbours()
    else:
        options, neighbours = placement.spread(place, nodes)
    remote: Any = ray.remote(num_cpus=0)(StageActor)
    actors = [remote.options(**own).remote() for own in options]
    hosts = ray.get([actor.address.remote() for actor in actors])
    stages = list(map(Stage, actors, hosts))
    _check_releases(stages)
    _start_ranks(place.grid, actors, hosts, neighbours)
    return stages, device


def _check_releases(stages: list[Stage]) -> None:
    """Another release may round differently, or misread the messages."""

    def release(_: object = None) -> str:  # local, so Ray sends its code and any release answers
        return importlib.metadata.version("stanchion")

    ours = release()
    found = ray.get([stage.actor.__ray_call__.remote(release) for stage in stages])
    for stage, theirs in zip(stages, found, strict=True):
        if theirs != ours:
            raise StartupError(
                f"Ray node {stage.host} has Stanchion {theirs}, and the server has {ours}; "
                "install the same on every node"
            )


def _start_ranks(
    grid: Grid, actors: list[Any], hosts: list[str], neighbours: placement.Neighbours
) -> None:
    addresses = [LOOPBACK] * len(actors) if len(set(hosts)) == 1 else hosts
    meeting_point = addresses[0], ray.get(actors[0].listen.remote(addresses[0]))
    ranks = placement.stage_ranks(grid, hosts, meeting_point, neighbours)
    stages = zip(actors, ranks, addresses, strict=True)
    ray.get([actor.start.remote(own, address) for actor, own, address in stages])


class Relay:
    """Carries one stage's messages. Ray does not order an async actor's calls, so this does."""

    def __init__(self, index: int, stage: Stage, deliver: Deliver) -> None:
        self.commands: asyncio.Queue[bytes] = asyncio.Queue()
        self._index, self._deliver = index, deliver
        self._actor, self._host = stage
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            await asyncio.gather(self._send_commands(), self._fetch_reports())
        except RayError as error:
            self._deliver(wire.Lost(f"Ray lost stage {self._index}: {_cause(error)}"))

    async def _send_commands(self) -> None:
        while True:
            await self._actor.send.remote(await take_all(self.commands))

    async def _fetch_reports(self) -> None:
        is_starting = True  # later reasons are shown to clients, who have no use for an address
        while True:
            for report in map(wire.decode_report, await self._actor.reports.remote()):
                if is_starting and isinstance(report, wire.Failed | wire.Lost):
                    report = type(report)(f"on Ray node {self._host}: {report.reason}")
                is_starting = is_starting and not isinstance(report, wire.Allocated)
                self._deliver(report)


async def drive(place: Place, channel: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=channel, limit=1 << 24)

    def deliver(report: wire.Report) -> None:
        writer.write(wire.frame(report))

    load = wire.decode_command(await read_body(reader))
    assert isinstance(load, wire.Load)
    placing = asyncio.create_task(asyncio.to_thread(start_stages, place, load.config))
    for _ in range(PLACING_SECONDS):
        deliver(wire.Working())
        if (await asyncio.wait([placing], timeout=1))[0]:
            break
    relays = []
    try:
        stages, device = await placing
    except StartupError as error:
        deliver(wire.Failed(str(error)))
    except Exception as error:
        traceback.print_exc()
        deliver(wire.Failed(f"Ray could not place the workers: {_cause(error)}"))
    else:
        reports = merge_reports(len(stages), deliver)
        relays = [Relay(index, stage, reports[index]) for index, stage in enumerate(stages)]
        load = wire.Load(replace(load.config, device=device))
    command = wire.encode(load)
    while True:
        for relay in relays:
            relay.commands.put_nowait(command)
        command = await read_body(reader)


def _cause(error: Exception) -> str:
    """On one line. A RayError gives it last, after a traceback or an actor's details."""
    if isinstance(error, RayError) and (lines := str(error).strip().splitlines()):
        return " ".join(lines[-1].split())
    return one_line(error)


def main() -> None:
    die_with_parent()
    tensor_size, stages, replica, replicas, descriptor = map(int, sys.argv[1:])
    place = Place(Grid(tensor_size, stages), replica, replicas)
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):  # the engine is gone
        asyncio.run(drive(place, socket.socket(fileno=descriptor)))


if __name__ == "__main__":
    main()
