"""One worker in a child process."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

import msgspec

from stanchion.types.errors import WorkerLostError
from stanchion.worker import wire

# -P keeps a stray module in the working directory from shadowing the package.
WORKER_COMMAND = (sys.executable, "-P", "-m", "stanchion.worker")
STALL_SECONDS = 30.0
WATCH_TICKS = 30


class WorkerProcess:
    steps_in_flight = 1

    def __init__(
        self, command: Sequence[str] = WORKER_COMMAND, stall_seconds: float = STALL_SECONDS
    ) -> None:
        self._command, self._stall_seconds = command, stall_seconds
        self._cleanup = contextlib.AsyncExitStack()

    async def start(self) -> None:
        self._unanswered = self._silent_ticks = 0
        self._froze = False
        ours, theirs = socket.socketpair()
        self._cleanup.callback(ours.close)
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [*self._command, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for the server, which then drains
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # numpy's pool goes unused
                )
            except OSError as error:
                raise WorkerLostError(f"the worker could not be started: {error}") from None
        self._cleanup.push_async_callback(self._kill)
        self._reader, self._writer = await asyncio.open_connection(sock=ours, limit=1 << 24)
        self._cleanup.callback(self._writer.transport.abort)
        self._cleanup.callback(asyncio.create_task(self._watch()).cancel)

    def send(self, command: wire.Command) -> None:
        self._unanswered += 1
        if not self._writer.is_closing():
            self._writer.write(wire.frame(command))

    async def receive(self) -> wire.Answer:
        while True:
            try:
                header = await self._reader.readexactly(wire.LENGTH.size)
                body = await self._reader.readexactly(*wire.LENGTH.unpack(header))
                answer: wire.Answer | wire.Working = wire.decode_answer(body)
            except (asyncio.IncompleteReadError, OSError):
                raise WorkerLostError(await self._cause_of_death()) from None
            except msgspec.DecodeError as error:
                raise WorkerLostError(f"the worker sent a broken answer: {error}") from None
            self._silent_ticks = 0
            if not isinstance(answer, wire.Working):
                self._unanswered -= 1
                return answer

    async def stop(self) -> None:
        await self._cleanup.aclose()

    async def _watch(self) -> None:
        # Ticks, not the clock, so that a pause of the whole machine is not held against it.
        while self._silent_ticks < WATCH_TICKS:
            await asyncio.sleep(self._stall_seconds / WATCH_TICKS)
            self._silent_ticks = self._silent_ticks + 1 if self._unanswered else 0
        self._froze = True
        self._writer.transport.abort()

    async def _cause_of_death(self) -> str:
        if self._froze:
            return f"the worker made no progress for {self._stall_seconds:g} s"
        status = await self._exit_status(seconds=1)
        if status is None:
            return "the worker closed its socket"
        if status < 0:
            return f"the worker was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"the worker exited with status {status}"

    async def _kill(self) -> None:
        self._process.kill()
        await self._exit_status(seconds=10)  # its memory must be back before another loads

    async def _exit_status(self, seconds: float) -> int | None:
        for _ in range(int(seconds * 100)):
            if self._process.poll() is not None:
                break
            await asyncio.sleep(0.01)
        return self._process.poll()
