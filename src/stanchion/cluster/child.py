"""A child process that takes commands and sends reports on a Unix socket."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from typing import Self

import msgspec

from stanchion.cluster.group import Deliver
from stanchion.types.errors import WorkerLostError
from stanchion.worker import wire


class Child:
    """Its socket's descriptor is added to the command. `name` is what messages call it."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        deliver: Deliver,
        environment: Mapping[str, str],
        descriptors: Sequence[int] = (),
    ) -> None:
        self._name, self._command, self._deliver = name, command, deliver
        self._environment, self._descriptors = environment, descriptors

    async def __aenter__(self) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, self._writer = await asyncio.open_connection(sock=ours, limit=1 << 24)
            try:
                self._process = subprocess.Popen(
                    [*self._command, str(theirs.fileno())],
                    pass_fds=[theirs.fileno(), *self._descriptors],
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for the server, which then drains
                    # numpy's pool goes unused
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **self._environment},
                )
            except OSError as error:
                self._writer.transport.abort()
                raise WorkerLostError(f"{self._name} could not be started: {error}") from None
        self._listening = asyncio.create_task(self._listen(reader))
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.kill()
        await self._exit_status(seconds=10)  # its memory must be back before another loads

    def kill(self) -> None:
        self._listening.cancel()
        with contextlib.suppress(ProcessLookupError, PermissionError):  # all have ended already
            os.killpg(self._process.pid, signal.SIGKILL)  # its session, with any local Ray in it
        self._writer.transport.abort()

    def send(self, command: wire.Command) -> None:
        self.write(wire.frame(command))

    def write(self, frame: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                self._deliver(wire.decode_report(await read_body(reader)))
        except (asyncio.IncompleteReadError, OSError):
            cause = await self._cause_of_death()
        except msgspec.DecodeError as error:
            cause = f"sent a broken answer: {error}"
        self._deliver(wire.Lost(f"{self._name} {cause}"))

    async def _cause_of_death(self) -> str:
        status = await self._exit_status(seconds=1)
        if status is None:
            return "closed its socket"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    async def _exit_status(self, seconds: float) -> int | None:
        for _ in range(int(seconds * 100)):
            if self._process.poll() is not None:
                break
            await asyncio.sleep(0.01)
        return self._process.poll()


async def read_body(reader: asyncio.StreamReader) -> bytes:
    header = await reader.readexactly(wire.LENGTH.size)
    return await reader.readexactly(*wire.LENGTH.unpack(header))
