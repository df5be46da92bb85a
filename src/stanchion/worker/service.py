"""A worker process: answers each command on its socket, in order, until the socket closes."""

import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable

from stanchion.types.config import Rank, WorkerConfig
from stanchion.types.errors import StartupError, WorkerLostError
from stanchion.worker import wire
from stanchion.worker.lifetime import die_with_parent
from stanchion.worker.runner import Runner

HEARTBEAT_SECONDS = 0.5
# A rank that dies makes its peers raise. They wait, so that the cause is heard first.
BYSTANDER_SECONDS = 0.3


class Service:
    def __init__(
        self, channel: socket.socket, make_runner: Callable[[WorkerConfig], Runner]
    ) -> None:
        self._channel, self._make_runner = channel, make_runner
        self._runner: Runner | None = None
        self._rank = Rank()
        self._sending = threading.Lock()

    def run(self) -> None:
        threading.Thread(target=self._report_progress, daemon=True).start()
        commands = self._channel.makefile("rb")
        while header := commands.read(wire.LENGTH.size):
            command = wire.decode_command(commands.read(*wire.LENGTH.unpack(header)))
            try:
                answer: wire.Report = self._answer(command)
            except Exception as error:
                answer = self._report_on(error)
            self._send(answer)
            if isinstance(answer, wire.Lost):
                return  # or the next step's rows would reach a rank that waits for this one's

    def _report_on(self, error: Exception) -> wire.Failed | wire.Lost:
        if isinstance(error, StartupError):
            return wire.Failed(str(error))
        if isinstance(error, WorkerLostError):
            return wire.Lost(str(error))
        is_alone, reason = self._rank.grid.ranks == 1, f"{type(error).__name__}: {error}"
        time.sleep(0 if is_alone else BYSTANDER_SECONDS)
        traceback.print_exception(error)
        # One rank cannot fail a step alone: it has left the others in a collective.
        return (
            wire.Failed(reason)
            if is_alone
            else wire.Lost(f"rank {self._rank.index} raised {reason}")
        )

    def _answer(self, command: wire.Command) -> wire.Answer:
        if isinstance(command, wire.Load):
            self._rank = command.config.rank
            self._runner = self._make_runner(command.config)
            return wire.Loaded(self._runner.load())
        assert self._runner is not None
        if isinstance(command, wire.Allocate):
            self._runner.allocate(command.cache)
            return wire.Allocated()
        return wire.Executed(self._runner.execute(command.step))

    def _report_progress(self) -> None:
        """Speaks only when the kernels have advanced: a live thread proves nothing about them.

        Imports count too, since many ranks that import PyTorch at once can take minutes.
        """
        seen = None
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            progress = len(sys.modules), self._runner and self._runner.progress
            if progress != seen:
                seen = progress
                self._send(wire.Working())

    def _send(self, message: wire.Message) -> None:
        with self._sending:
            try:
                self._channel.sendall(wire.frame(message))
            except OSError:
                os._exit(0)  # the engine is gone, and a step may have minutes left to run


def main(make_runner: Callable[[WorkerConfig], Runner] = Runner) -> None:
    """Serve the engine on the socket whose descriptor is the last argument."""
    die_with_parent()
    try:
        Service(socket.socket(fileno=int(sys.argv[-1])), make_runner).run()
    except ConnectionError:
        return
