"""A worker process: answers each command on its socket, in order, until the socket closes."""

import atexit
import gc
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from stanchion.types.errors import StartupError, WorkerLostError
from stanchion.types.step import Drawn, LateMasks
from stanchion.types.worker import Rank, WorkerConfig
from stanchion.worker import wire
from stanchion.worker.deltas import StepDecoder
from stanchion.worker.lifetime import die_with_parent
from stanchion.worker.runner import Runner

HEARTBEAT_SECONDS = 0.5
# A rank that dies makes its peers raise. They wait, so that the cause is heard first.
BYSTANDER_SECONDS = 0.3

# More than a full step makes. They end with it, so a collection in its midst would free none.
YOUNG_OBJECTS = 5000


class WorkerService:
    def __init__(
        self, channel: socket.socket, make_runner: Callable[[WorkerConfig], Runner]
    ) -> None:
        self._channel, self._make_runner = channel, make_runner
        self._runner: Runner | None = None
        self._rank = Rank()
        self._steps = StepDecoder()
        self._commands = self._read_commands()
        self._put_back: wire.Command | None = None
        self._sending = threading.Lock()
        # Waits for a device that runs ahead, and answers in order, while the next step is queued.
        self._waiter: ThreadPoolExecutor | None = None

    def run(self) -> None:
        threading.Thread(target=self._report_progress, daemon=True).start()
        while command := self._put_back or next(self._commands, None):
            self._put_back = None
            if isinstance(command, wire.Mask):
                continue  # its step failed before it asked
            try:
                answer: wire.Report | Iterator[Drawn] = self._answer(command)
            except Exception as error:
                answer = self._report_on(error)
            if isinstance(answer, wire.Lost):
                self._send(answer)
                return  # or the next step's rows would reach a rank that waits for this one's
            if self._waiter is None:
                self._send_when_ready(answer)
            else:
                self._waiter.submit(self._send_when_ready, answer)

    def _read_commands(self) -> Iterator[wire.Command]:
        stream = self._channel.makefile("rb")
        while header := stream.read(wire.LENGTH.size):
            yield wire.decode_command(stream.read(*wire.LENGTH.unpack(header)))

    def _await_masks(self) -> LateMasks:
        command = next(self._commands, None)
        if isinstance(command, wire.Mask):
            return command.masks
        self._put_back = command
        return LateMasks([])

    def _send_when_ready(self, answer: wire.Report | Iterator[Drawn]) -> None:
        if not isinstance(answer, wire.Message):
            try:
                answer = wire.Executed(list(answer))
            except Exception as error:
                answer = self._report_on(error)
        self._send(answer)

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

    def _answer(self, command: wire.Command) -> wire.Answer | Iterator[Drawn]:
        if isinstance(command, wire.Load):
            self._rank = command.config.rank
            self._runner = self._make_runner(command.config)
            device = self._runner.load()
            self._waiter = ThreadPoolExecutor(1) if device.is_asynchronous else None
            return wire.Loaded(device)
        assert self._runner is not None
        if isinstance(command, wire.Allocate):
            self._runner.allocate(command.cache)
            gc.freeze()  # or the device would idle while a full collection walked all of PyTorch
            atexit.register(gc.unfreeze)  # or Triton would report leaks
            gc.set_threshold(YOUNG_OBJECTS)
            return wire.Allocated()
        if isinstance(command, wire.Copy):
            return wire.Copied(self._runner.transfer(command.transfer))
        assert isinstance(command, wire.Execute)
        step = self._steps.decode(command)
        if self._waiter is not None:
            return self._runner.queue(step, self._await_masks)
        return wire.Executed(self._runner.execute(step, self._await_masks))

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
        WorkerService(socket.socket(fileno=int(sys.argv[-1])), make_runner).run()
    except ConnectionError:
        return
