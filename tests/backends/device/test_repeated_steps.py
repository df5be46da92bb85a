"""What a device keeps between steps, under the real scheduler, recovery and wire."""

import itertools
import random
from array import array
from collections import Counter, deque
from dataclasses import replace

import pytest

from stanchion.backends.device import passes, tables
from stanchion.core.constraints import BadWords
from stanchion.core.recovery import CANARY_PAGES, Recovery
from stanchion.core.scheduler import Scheduler
from stanchion.types.config import Speculation
from stanchion.types.request import Request
from stanchion.types.step import LateMasks, Sampler
from stanchion.worker import wire
from stanchion.worker.deltas import StepDecoder, StepEncoder
from tests.backends.device.support import OnTensors
from tests.support.tiny import VOCAB_SIZE, token_ids

# Only a token of the other parity may follow, so a mask that is a step late would show.
ALTERNATING = BadWords((a, b) for a in range(VOCAB_SIZE) for b in range(a % 2, VOCAB_SIZE, 2))


def draw_request(rng):
    prompt = token_ids(rng.choice([0, 18])) + token_ids(rng.randint(1, 8), rng.random())
    # The penalty makes a token likelier, so a history with a wrong one would show.
    sampler = Sampler(
        rng.randrange(99), temperature=1, presence_penalty=-3, prompt_length=rng.randrange(2)
    )
    return Request(prompt, sampler, 16, constraints=(ALTERNATING,) * rng.randrange(2))


def run_with_faults(engine, requests, rng):
    """Steps fail by chance, before their forward pass or after it, but never one that is alone."""
    config = engine.scheduler.config
    cache = replace(config.cache, pages=tuple(n - CANARY_PAGES for n in config.cache.pages))
    scheduler = Scheduler(replace(config, cache=replace(cache, max_length=48)))
    recovery, encoder, decoder = Recovery(scheduler), StepEncoder(), StepDecoder()
    sequences, socket, events = list(map(scheduler.add, requests)), deque(), Counter()
    while True:
        for command in recovery.next_commands():
            is_mask = isinstance(command, LateMasks)
            socket.append(wire.encode(wire.Mask(command) if is_mask else encoder.encode(command)))
        if not socket:
            break
        step, masks = decoder.decode(wire.decode_command(socket.popleft())), LateMasks([])
        if any(draw.awaits_mask for draw in step.draws):
            masks = wire.decode_command(socket.popleft()).masks
            events["late_masks"] += sum(map(bool, masks.masks))
        fault = rng.choice(["before", "after", *[None] * 10]) if step.spans[1:] else None
        events[fault] += 1
        events["relative"] += any(span.leeway for span in step.spans)
        if fault != "before":
            results = list(engine.runner.queue(step, lambda masks=masks: masks))
        if fault:
            recovery.step_failed("by chance")
        else:
            recovery.step_done(results)
    stats = scheduler.stats
    events.update(preemptions=stats.preemptions, hits=stats.prefix_hits, void=stats.void_rows)
    events.update(accepted=stats.accepted_tokens, drafts=stats.draft_tokens)
    return [own.tokens[len(own.request.prompt) :].tolist() for own in sequences], events


def test_repeats_and_preemptions_leave_tables_histories_and_masks_right(tiny, monkeypatch):
    rng = random.Random(0)
    requests = [draw_request(rng) for _ in range(8)]
    calm = OnTensors(tiny, "torch").run(requests)
    monkeypatch.setattr(passes, "GRAPH_PAGES", 40)  # so that the tables often start over
    monkeypatch.setattr(tables, "SPARE_PAGES", 1)
    steps = {"runs_ahead": True, "steps_in_flight": 2, "step_tokens": 20}
    replies, events = run_with_faults(OnTensors(tiny, "torch", tokens=128, **steps), requests, rng)
    assert replies == [[row.token for row in reply] for reply in calm]
    assert all(events[name] for name in ("before", "after", "late_masks", "preemptions", "hits"))


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5"])
def test_drafts_and_rows_that_got_no_mask_change_no_token_beside_windows_and_states(family, name):
    rng, folder = random.Random(0), family(name)[0]
    requests = [draw_request(rng) for _ in range(8)]
    # Among four tokens, n-grams often match, and every count in a history matters.
    ids, biases = array("i", range(4)).tobytes(), array("f", [30] * 4).tobytes()
    few = {"bias_ids": ids, "bias_values": biases, "presence_penalty": 0, "frequency_penalty": -0.3}
    requests = [replace(own, sampler=replace(own.sampler, **few)) for own in requests]
    calm = OnTensors(folder, "torch").run(requests)
    steps = {"runs_ahead": True, "steps_in_flight": 2, "balance_rows": 32}
    steps |= {"speculation": Speculation(2, 2, 3), "clock": itertools.count(0, 0.04).__next__}
    engine = OnTensors(folder, "torch", tokens=256, **steps)
    replies, events = run_with_faults(engine, requests, rng)
    assert replies == [[row.token for row in reply] for reply in calm]
    assert events["void"] and events["late_masks"] and 0 < events["accepted"] < events["drafts"]
