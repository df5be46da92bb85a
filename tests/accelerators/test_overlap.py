"""A step that is sent before the last one has been answered, through the worker's real service."""

import socket
import threading
from array import array

from stanchion.engine.sizing import plan_steps
from stanchion.ops.tensors.accelerator import Accelerator
from stanchion.types.config import CacheShape, EngineConfig, WorkerConfig
from stanchion.types.request import Request
from stanchion.types.step import LAST_SAMPLED, SAMPLE, Draw, Sampler, Span, Step
from stanchion.worker import wire
from stanchion.worker.runner import Runner
from stanchion.worker.service import Service
from tests.accelerators.support import OnTensors, on_both

CACHE = CacheShape(4, 2, 8)
PROMPT = [5, 6, 7, 8]
# The penalty makes a token likelier, so a history that lacked the awaited one would show.
SAMPLER = Sampler(seed=4, temperature=1, presence_penalty=-9, prompt_length=len(PROMPT))


def step(start, tokens, history):
    draw = Draw(SAMPLER, len(history), SAMPLE, 0, array("i", history).tobytes(), b"")
    return wire.Execute(Step([Span(start, tokens, [3, 1, 2], 1)], [draw]))


@on_both
def test_the_next_step_is_queued_while_the_results_of_this_one_are_awaited(
    tiny, backend, monkeypatch
):
    (wanted,) = OnTensors(tiny, backend).run([Request(PROMPT, SAMPLER, 2)])
    download, queued = Accelerator.download, threading.Semaphore(0)

    def late(self, tensor):
        result = download(self, tensor)
        queued.release()
        return lambda: (all_queued.wait(60), result())[1]

    all_queued = threading.Event()
    monkeypatch.setattr(Accelerator, "download", late)
    ours, theirs = socket.socketpair()
    service = Service(theirs, Runner)
    monkeypatch.setattr(service, "_report_progress", lambda: None)
    threading.Thread(target=service.run, daemon=True).start()
    with ours, ours.makefile("rb") as stream:
        for command in (
            wire.Load(WorkerConfig(str(tiny), "float32", 1, backend=backend, device="cpu")),
            wire.Allocate(CACHE),
            step(0, PROMPT, PROMPT),
            step(4, [LAST_SAMPLED], [*PROMPT, LAST_SAMPLED]),
            step(0, [10**6], PROMPT),
        ):
            ours.sendall(wire.frame(command))
        assert queued.acquire(timeout=60) and queued.acquire(timeout=30)
        all_queued.set()
        loaded, _, first, second, failed = (
            wire.decode_report(stream.read(*wire.LENGTH.unpack(stream.read(wire.LENGTH.size))))
            for _ in range(5)
        )
    assert [d.token for d in first.results + second.results] == [wanted[0].token] * 2
    assert abs(second.results[0].logprob - wanted[1].logprob) < 1e-5
    assert isinstance(failed, wire.Failed)
    for stages, expected in ((1, (2, True)), (3, (3, False))):
        config = EngineConfig(model="", pipeline_parallel_size=stages)
        plan = plan_steps(config, CACHE, loaded.device, 333, stages)
        assert (plan.steps_in_flight, plan.runs_ahead) == expected
