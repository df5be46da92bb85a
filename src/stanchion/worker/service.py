"""A worker process: answers each command on its socket, in order, until the socket closes."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable

from stanchion.types.config import WorkerConfig
from stanchion.types.errors import StartupError
from stanchion.worker import wire
from stanchion.worker.runner import Runner

HEARTBEAT_SECONDS = 0.5
PR_SET_PDEATHSIG = 1


class Service:
    def __init__(
        self, channel: socket.socket, make_runner: Callable[[WorkerConfig], Runner]
    ) -> None:
        self._channel, self._make_runner = channel, make_runner
        self._runner: Runner | None = None
        self._sending = threading.Lock()

    def run(self) -> None:
        threading.Thread(target=self._report_progress, daemon=True).start()
        commands = self._channel.makefile("rb")
        while header := commands.read(wire.LENGTH.size):
            command = wire.decode_command(commands.read(*wire.LENGTH.unpack(header)))
            try:
                answer = self._answer(command)
            except StartupError as error:
                answer = wire.Failed(str(error))
            except Exception as error:
                traceback.print_exc()
                answer = wire.Failed(f"{type(error).__name__}: {error}")
            self._send(answer)

    def _answer(self, command: wire.Command) -> wire.Answer:
        if isinstance(command, wire.Load):
            self._runner = self._make_runner(command.config)
            return wire.Loaded(self._runner.load())
        assert self._runner is not None
        if isinstance(command, wire.Allocate):
            self._runner.allocate(command.cache)
            return wire.Allocated()
        return wire.Executed(self._runner.execute(command.step))

    def _report_progress(self) -> None:
        """Speaks only when the kernels have advanced: a live thread proves nothing about them."""
        seen = 0
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            if self._runner is not None and self._runner.progress != seen:
                seen = self._runner.progress
                self._send(wire.Working())

    def _send(self, message: wire.Message) -> None:
        with self._sending:
            try:
                self._channel.sendall(wire.frame(message))
            except OSError:
                os._exit(0)  # the engine is gone, and a step may have minutes left to run


def main(make_runner: Callable[[WorkerConfig], Runner] = Runner) -> None:
    """Serve the engine on the socket whose descriptor is the last argument."""
    if sys.platform == "linux":
        # Even a frozen worker must die with its server. Elsewhere the closed socket ends it.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        Service(socket.socket(fileno=int(sys.argv[-1])), make_runner).run()
    except ConnectionError:
        return
