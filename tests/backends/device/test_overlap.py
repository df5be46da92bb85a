"""A step that is sent before the last one has been answered, through the worker's real service."""

import socket
import threading
from array import array
from collections import deque
from contextlib import contextmanager
from dataclasses import replace

from stanchion.backends.device.accelerator import Accelerator
from stanchion.backends.device.passes import Passes
from stanchion.checkpoint.identity import identify
from stanchion.core.work import make_step
from stanchion.engine.plan import LaunchPlan
from stanchion.engine.sizing import plan_steps
from stanchion.types.cache import CacheGroup, CacheShape
from stanchion.types.config import EngineConfig
from stanchion.types.request import Request
from stanchion.types.step import LAST_SAMPLED, SAMPLE, Draw, LateMasks, Sampler, Span, Step
from stanchion.types.worker import WorkerConfig
from stanchion.worker import wire
from stanchion.worker.deltas import StepEncoder
from stanchion.worker.runner import Runner
from stanchion.worker.service import WorkerService
from tests.backends.device.support import OnTensors, on_both
from tests.support.tiny import VOCAB_SIZE, largest_gap

CACHE = CacheShape((CacheGroup(2, 1),), (4,), 8)
PROMPT = [5, 6, 7, 8]
# The penalty makes a token likelier, so a history that lacked the awaited one would show.
SAMPLER = Sampler(seed=4, temperature=1, presence_penalty=-9, prompt_length=len(PROMPT))


def step(start, tokens, history=(), awaits_mask=False):
    past = array("i", history).tobytes()
    draw = Draw(SAMPLER, start + len(tokens), SAMPLE, 0, past, b"", awaits_mask)
    return StepEncoder().encode(Step([Span(start, tokens, [[3, 1, 2]], 1)], [draw]))


@contextmanager
def loaded_worker(folder, backend):
    """Functions that send commands and read a report, and the worker's device."""
    ours, theirs = socket.socketpair()
    service = WorkerService(theirs, Runner)
    service._report_progress = lambda: None
    threading.Thread(target=service.run, daemon=True).start()
    ours.settimeout(120)

    def send(*commands):
        ours.sendall(b"".join(map(wire.frame, commands)))

    def read():
        return wire.decode_report(stream.read(*wire.LENGTH.unpack(stream.read(wire.LENGTH.size))))

    with ours, ours.makefile("rb") as stream:
        config = WorkerConfig(identify(folder), "float32", 1, backend=backend, device="cpu")
        send(wire.Load(config), wire.Allocate(CACHE))
        loaded, _ = read(), read()
        yield send, read, loaded.device


@on_both
def test_the_next_step_is_queued_while_the_results_of_this_one_are_awaited(
    tiny, backend, monkeypatch
):
    (wanted,) = OnTensors(tiny, backend).run([Request(PROMPT, SAMPLER, 3)])
    download, queued = Accelerator.download, threading.Semaphore(0)

    def late(self, tensor):
        result = download(self, tensor)
        queued.release()
        return lambda: (all_queued.wait(60), result())[1]

    all_queued = threading.Event()
    monkeypatch.setattr(Accelerator, "download", late)
    with loaded_worker(tiny, backend) as (send, read, device):
        send(
            step(0, PROMPT, PROMPT),
            step(4, [LAST_SAMPLED], [*PROMPT, LAST_SAMPLED]),
            step(5, [LAST_SAMPLED], [*PROMPT, wanted[0].token, LAST_SAMPLED]),
            step(0, [10**6], PROMPT),
        )
        assert queued.acquire(timeout=60) and queued.acquire(timeout=30)
        all_queued.set()
        *answers, failed = (read() for _ in range(4))
    drawn = [answer.results[0] for answer in answers]
    assert [row.token for row in drawn] == [row.token for row in wanted]
    assert drawn[0].token == drawn[1].token
    assert largest_gap(*([row.logprob for row in own] for own in (drawn, wanted))) < 1e-5
    assert isinstance(failed, wire.Failed)
    for stages, expected in ((1, (2, True)), (3, (3, False))):
        config = EngineConfig(model="", pipeline_parallel_size=stages)
        plan = plan_steps(config, CACHE, device, 333, stages)
        assert (plan.steps_in_flight, plan.runs_ahead) == expected


def test_a_forward_pass_runs_before_its_mask_arrives(tiny, monkeypatch):
    def only(token):
        return wire.Mask(LateMasks([(1 << token).to_bytes(VOCAB_SIZE // 8 + 1, "little")]))

    forward, passes = Passes.forward, threading.Semaphore(0)
    monkeypatch.setattr(Passes, "forward", lambda *given: (forward(*given), passes.release()))
    with loaded_worker(tiny, "torch") as (send, read, _):
        send(step(0, PROMPT), step(4, [LAST_SAMPLED], awaits_mask=True))
        assert read().results and passes.acquire(timeout=60) and passes.acquire(timeout=60)
        send(only(99))
        assert read().results[0].token == 99

        # The masks of a step that fails are not taken for the next one's.
        send(step(0, [10**6], awaits_mask=True), only(98), step(0, [5], awaits_mask=True), only(97))
        assert isinstance(read(), wire.Failed) and read().results[0].token == 97

        # Another command in their place, as at a stop, lets the step end and is itself obeyed.
        send(step(0, PROMPT, awaits_mask=True), step(0, PROMPT))
        assert read() == read()


def test_a_draft_model_follows_the_rows_that_ran_ahead_while_it_did_not_pay(tiny):
    asked = {"method": "draft_model", "model": str(tiny), "num_speculative_tokens": 2}
    config = EngineConfig(model=str(tiny), speculative_config=asked)
    draft = LaunchPlan(config).draft.identify(identify(tiny))
    steps = {"runs_ahead": True, "steps_in_flight": 2, "balance_rows": 2}
    engine = OnTensors(tiny, "torch", {"draft": draft}, speculation=config.speculation, **steps)
    sampler = Sampler(seed=1, temperature=1, presence_penalty=-2, prompt_length=len(PROMPT))
    long = Request(PROMPT, sampler, 24)
    sequence, in_flight = engine.scheduler.add(long), deque()
    for token in range(5):  # so many that no guess pays, until they end
        engine.scheduler.add(replace(long, prompt=[token], max_tokens=8))
    while not sequence.ended:
        while len(in_flight) < 2 and (works := engine.scheduler.schedule()):
            in_flight.append((works, engine.runner.queue(make_step(works))))
        works, drawn = in_flight.popleft()
        engine.scheduler.commit(works, drawn)
    (wanted,) = OnTensors(tiny, "torch").run([long])
    assert sequence.tokens[len(PROMPT) :].tolist() == [row.token for row in wanted]
    assert engine.stats.rows_run_ahead >= 30
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens > 4
