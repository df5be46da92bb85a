"""Runs the engine beside a caller that is not asynchronous."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from stanchion.engine.engine import Engine
from stanchion.engine.launch import launch
from stanchion.types.config import EngineConfig
from stanchion.types.errors import UnavailableError

T = TypeVar("T")

WIND_DOWN_SECONDS = 15


class Background:
    """An engine on an event loop in its own thread, which works inside a notebook's loop too."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._engine: Engine | None = None
        self._process = os.getpid()  # a fork copies this object, but not its thread
        self._closing, self._is_closed = threading.RLock(), False
        self._thread = threading.Thread(target=self._serve, name="stanchion", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        self._loop.run_forever()
        if self._engine is not None:
            self._loop.run_until_complete(self._engine.stop())
        # Each call that is left ends by itself now, and another thread may be waiting for it.
        if left := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(left, timeout=WIND_DOWN_SECONDS))
        self._loop.close()

    def start(self, config: EngineConfig) -> Engine:
        self._engine = self.call(launch(config))
        return self._engine

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if os.getpid() != self._process:
            coroutine.close()
            raise RuntimeError(
                "an LLM cannot be used in a forked process; make it in the process that uses it"
            )
        with self._closing:
            if self._is_closed:
                coroutine.close()
                raise UnavailableError("this LLM has been shut down")
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, stop what was asked for

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._closing:
            self._is_closed = True
            self._loop.call_soon_threadsafe(self._loop.stop)
        if threading.current_thread() is not self._thread:  # the collector runs on any thread
            self._thread.join()
