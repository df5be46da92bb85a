import asyncio
from contextlib import asynccontextmanager

import pytest

from stanchion.cluster.group import WatchedGroup
from stanchion.cluster.process import use_interface
from stanchion.types.errors import WorkerLostError
from stanchion.types.moves import NO_MOVES
from stanchion.types.step import LateMasks
from stanchion.types.worker import Device, WorkerConfig
from stanchion.worker import wire


@pytest.mark.parametrize(
    "asked, found, answered, limit",
    [
        ("cpu", "cpu", 0, "0.03"),
        ("auto", "cuda", 0, "0.3"),
        ("auto", "cpu", 1, "0.03"),
        ("auto", "cuda", 1, "0.3"),
        ("cuda", "cuda", 2, "0.3"),
        ("cuda", "cuda", 3, "0.03"),
    ],
)
def test_an_accelerator_may_be_silent_for_longer_until_its_first_step(
    asked, found, answered, limit
):
    load = wire.Load(WorkerConfig(None, "auto", None, device=asked))
    commands = [load, wire.Allocate(None), *[wire.Execute([], [], NO_MOVES)] * 2]
    loaded = wire.Loaded(Device("", "", 0, 0, 0, 0, kind=found))
    answers = [loaded, wire.Allocated(), wire.Executed([])][:answered]

    @asynccontextmanager
    async def start(deliver):
        yield lambda command: answers and deliver(answers.pop(0))

    async def run():
        group = WatchedGroup(start, 1, stall_seconds=0.03)
        await group.start()
        for command in commands:
            group.send(command)
            await group.receive()

    with pytest.raises(WorkerLostError, match=f"no progress for {limit} s"):
        asyncio.run(run())


def test_masks_are_owed_no_answer():
    @asynccontextmanager
    async def start(deliver):
        yield lambda command: None

    async def run():
        group = WatchedGroup(start, 1, stall_seconds=1)
        await group.start()
        group.send(wire.Mask(LateMasks([])))
        owed = group._unanswered
        await group.stop()
        return owed

    assert asyncio.run(run()) == 0


def test_an_interface_is_named_exactly():
    assert list(use_interface("eth1").values()) == ["eth1", "=eth1", "=eth1"]
