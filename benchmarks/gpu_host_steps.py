"""One process of `gpu_host`: for each line that it reads, it times some steps and prints them.

The real scheduler, recovery, wire, runner and `triton` back end do the steps, in CPU time and
without the sockets. PyTorch's operations are dispatched but not computed, and a kernel's launch or
a graph's replay counts as one of them. Stanchion is whichever checkout is first on the path.
"""

import gc
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu_host_checkout import find, stand_in_for_a_gpu, use_the_path

STREAMS, VOCABULARY, PAGE_SIZE = 256, 64, 16
STEPS, REPLY = 16, 512  # in a turn, and room for all the turns
USUAL_YOUNG_OBJECTS = gc.get_threshold()[0]
ON_HOST = torch.ops.aten.empty.memory_format, torch.ops.aten.copy_.default


class IdleDevice(TorchDispatchMode):
    """Answers a step's operations with what they gave in an earlier step."""

    def __init__(self) -> None:
        super().__init__()
        self.operations, self._results = 0, dict[tuple[int, Any], Any]()

    def __torch_dispatch__(self, operation: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        if operation.is_view or operation in ON_HOST:
            return operation(*given, **named or {})
        self.operations += 1
        if (key := (self.operations, operation)) not in self._results:
            self._results[key] = result = operation(*given, **named or {})
            if "empty" in operation.__name__:  # no kernel will fill it
                result.zero_()
        return self._results[key]


@dataclass
class Checkout:
    """What differs between them."""

    worker: Any
    cache: Any
    settings: dict[str, Any]
    configure: Callable[..., Any]
    to_message: Callable[[Any], Any]
    to_step: Callable[[Any], Any]
    young_objects: int  # that its worker makes between collections


def open_checkout(model: str, pages: int, length: int) -> Checkout:
    settings = "float32", 1, None, "triton", "cpu"
    if find_spec("stanchion.backends") is None:  # e895f42
        stand_in_for_a_gpu("ops.tensors", [STREAMS])
        return Checkout(
            find("types.config.WorkerConfig")(model, *settings),
            find("types.config.CacheShape")(pages, PAGE_SIZE, length),
            {},
            find("types.config.SchedulerConfig"),
            find("worker.wire.Execute"),
            lambda message: message.step,
            USUAL_YOUNG_OBJECTS,
        )
    stand_in_for_a_gpu("backends.device", [STREAMS])
    group = find("types.cache.CacheGroup")(PAGE_SIZE, 1)
    return Checkout(
        find("types.worker.WorkerConfig")(find("checkpoint.identity.identify")(model), *settings),
        find("types.cache.CacheShape")((group,), (pages,), length),
        {"recalls": True} if hasattr(find("core.config.SchedulerConfig"), "recalls") else {},
        find("core.config.SchedulerConfig"),
        find("worker.deltas.StepEncoder")().encode,
        find("worker.deltas.StepDecoder")().decode,
        getattr(import_module("stanchion.worker.service"), "YOUNG_OBJECTS", USUAL_YOUNG_OBJECTS),
    )


class Steps:
    def __init__(self, model: str, context: int) -> None:
        length = context + PAGE_SIZE + REPLY
        self._own = own = open_checkout(model, STREAMS * (length // PAGE_SIZE + 2), length)
        self._wire = import_module("stanchion.worker.wire")
        self._runner = find("worker.runner.Runner")(own.worker)
        self._runner.load()
        self._runner.allocate(own.cache)
        sizes = {"max_sequences": STREAMS, "step_tokens": STREAMS * length, "balance_rows": 128}
        sizes |= {"cache": own.cache, "vocab_size": VOCABULARY, "steps_in_flight": 2}
        config = own.configure(runs_ahead=True, **sizes, **own.settings)
        self._scheduler = find("core.scheduler.Scheduler")(config)
        self._recovery = find("core.recovery.Recovery")(self._scheduler)
        self._start_streams(context)
        for _ in range(config.steps_in_flight):  # the first sends whole tables
            self._device = IdleDevice()
            self._execute(self._wire.frame(own.to_message(self._recovery.next_step())))
        gc.freeze()  # as the server and a worker do

    def _start_streams(self, context: int) -> None:
        """They share no page, and some reach a new one in every step."""
        for stream in range(STREAMS):
            prompt = [*divmod(stream, VOCABULARY)] + [1] * (context - 2 + stream % PAGE_SIZE)
            sampler = find("types.step.Sampler")(
                stream,
                temperature=0.7,
                top_k=20,
                repetition_penalty=1.05,
                prompt_length=len(prompt),
            )
            self._scheduler.add(find("types.request.Request")(prompt, sampler, REPLY))
        drawn = find("types.step.Drawn")(1, 0.0, 1, [], [])
        for _ in "canary", "prompts":
            self._recovery.step_done([drawn] * len(self._recovery.next_step().draws))
        self._scheduler.take_updates()
        self._answer = self._wire.encode(self._wire.Executed([drawn] * STREAMS))

    def _schedule(self) -> tuple[float, bytes]:
        """The engine's part: it takes the older step's answer, and sends a new step."""
        wire, began = self._wire, time.thread_time()
        self._recovery.step_done(wire.decode_report(self._answer).results)
        sent = wire.frame(self._own.to_message(self._recovery.next_step()))
        assert len(self._scheduler.take_updates()) == STREAMS
        return time.thread_time() - began, sent

    def _execute(self, sent: bytes) -> tuple[float, int]:
        wire, self._device.operations, began = self._wire, 0, time.thread_time()
        with self._device:
            step = self._own.to_step(wire.decode_command(memoryview(sent)[wire.LENGTH.size :]))
            wire.frame(wire.Executed(self._runner.execute(step)))
        assert len(step.spans) == len(step.draws) == STREAMS
        del step
        return time.thread_time() - began, self._device.operations

    def turn(self) -> list[dict[str, float]]:
        """Each side does all its steps in a row, since it would have a core to itself."""
        gc.set_threshold(USUAL_YOUNG_OBJECTS)
        scheduled = [self._schedule() for _ in range(STEPS)]
        gc.set_threshold(self._own.young_objects)
        executed = [self._execute(sent) for _, sent in scheduled]
        return [
            {"engine": engine, "worker": worker, "bytes": len(sent), "operations": operations}
            for (engine, sent), (worker, operations) in zip(scheduled, executed, strict=True)
        ]


if __name__ == "__main__":
    use_the_path()
    steps = Steps(sys.argv[1], int(sys.argv[2]))
    for _ in sys.stdin:
        print(json.dumps(steps.turn()), flush=True)
    gc.unfreeze()  # or Triton would report leaks
