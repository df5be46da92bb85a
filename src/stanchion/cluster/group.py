"""The workers as the engine sees them: one thing that answers commands in order."""

from typing import Protocol

from stanchion.worker import wire


class WorkerGroup(Protocol):
    steps_in_flight: int

    async def start(self) -> None: ...

    def send(self, command: wire.Command) -> None:
        """Never blocks or fails: a loss shows in `receive`."""

    async def receive(self) -> wire.Answer:
        """The next answer. Raises WorkerLostError if a worker dies or freezes, even when idle."""

    async def stop(self) -> None:
        """End the workers. The group can then be started again."""
