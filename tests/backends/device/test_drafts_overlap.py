"""Spans that run ahead of drafts, and draft passes that run ahead of their guesses."""

import random
from collections import deque
from dataclasses import replace

import pytest

from stanchion.backends.device.accelerator import Accelerator, Processor
from stanchion.backends.device.passes import Passes
from stanchion.checkpoint.identity import identify
from stanchion.core.config import DraftCosts
from stanchion.core.work import make_step
from stanchion.engine.plan import LaunchPlan
from stanchion.types.config import EngineConfig
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, Sampler
from stanchion.types.worker import Grid
from stanchion.worker import wire
from stanchion.worker.deltas import StepEncoder
from tests.backends.device.support import OnTensors, StandInRuntime
from tests.backends.device.test_repeated_steps import draw_request, run_with_faults
from tests.drafts.reference import EagleHead, MtpHead
from tests.drafts.test_guesses import record_guesses
from tests.support.offline import Offline
from tests.support.tiny import make_checkpoint, token_ids

AHEAD = {"runs_ahead": True, "steps_in_flight": 2}
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
# The penalty makes a token likelier, so n-grams match, and a wrong history would show.
LOOPING = Sampler(seed=1, temperature=1, presence_penalty=-6, frequency_penalty=0.2)


def drafting(folder, asked=None, backend="torch", **settings):
    """By default the model drafts for itself."""
    asked = {"num_speculative_tokens": 3} | (asked or {"model": str(folder)})
    ranks = settings.get("grid", Grid()).tensor_size
    config = EngineConfig(model=str(folder), speculative_config=asked, tensor_parallel_size=ranks)
    plan = LaunchPlan(config).draft
    worker = {"draft": plan and plan.identify(identify(folder))}
    return OnTensors(folder, backend, worker, speculation=config.speculation, **AHEAD | settings)


def run_ahead(engine, requests):
    """The replies, and how many drafts were verified by spans that had been sent as relative."""
    scheduler, in_flight, drafts = engine.scheduler, deque(), 0
    replies = {scheduler.add(request): [] for request in requests}
    while True:
        while len(in_flight) < 2 and (works := scheduler.schedule()):
            relative = [work for work in works if work.span.leeway]
            in_flight.append((works, relative, deque(engine.runner.execute(make_step(works)))))
        if not in_flight:
            return list(replies.values()), drafts
        works, relative, results = in_flight.popleft()
        drafts += sum(len(work.drafts) for work in relative)
        assert len(results) == sum(len(work.draws) for work in works)
        scheduler.commit(works, results)
        for update in scheduler.take_updates():
            replies[update.sequence] += update.tokens


def tokens_of(replies):
    return [[drawn.token for drawn in reply] for reply in replies]


def looping_requests(count, length):
    return [Request(token_ids(3 + n, n), replace(LOOPING, seed=n), length) for n in range(count)]


@pytest.fixture
def head(tmp_path):
    def make(method):
        if method == "mtp":
            reference = MtpHead("glm4-moe", tmp_path)
            return reference, reference.folder, {"method": "mtp"}
        (tmp_path / "head").mkdir()
        folder = make_checkpoint(tmp_path, num_hidden_layers=7)
        return EagleHead(folder, tmp_path / "head", False), folder, {"model": f"{tmp_path}/head"}

    return make


@pytest.mark.parametrize("asked", [NGRAM, None], ids=["ngram", "draft_model"])
def test_drafts_that_run_ahead_change_no_bit_on_triton(tiny, asked):
    requests = looping_requests(1, 14)
    engine = drafting(tiny, asked, "triton")
    replies, drafts = run_ahead(engine, requests)
    assert replies == OnTensors(tiny, "triton").run(requests)
    assert drafts > 2 and engine.stats.accepted_tokens


@pytest.mark.parametrize(
    "name, settings",
    [
        ("llama", {"runtime": StandInRuntime()}),
        ("llama", {"grid": Grid(2)}),  # one rank has the draft, and both need its guesses
        ("mistral", {}),
        ("qwen3.5", {}),
    ],
    ids=["graphs", "two ranks", "windows", "states"],
)
def test_a_model_that_drafts_for_itself_is_never_wrong_when_it_runs_ahead(family, name, settings):
    folder, requests = family(name)[0], looping_requests(3, 40)
    engine = drafting(folder, **settings)
    replies, drafts = run_ahead(engine, requests)
    assert tokens_of(replies) == tokens_of(OnTensors(folder, "torch").run(requests))
    stats = engine.stats
    assert stats.accepted_tokens == stats.draft_tokens >= drafts > 50
    assert stats.computed_tokens == sum(len(own.prompt) + 39 for own in requests)


@pytest.mark.parametrize("method", ["ngram", "draft_model", "mtp", "eagle3"])
def test_failed_steps_and_late_masks_change_no_token(tiny, head, method):
    folder, asked = tiny, {"ngram": NGRAM, "draft_model": None}.get(method)
    if method in ("mtp", "eagle3"):
        _, folder, asked = head(method)
    rng = random.Random(0)
    requests = [draw_request(rng) for _ in range(20)]
    # So hot that a random head, with the same noise, is often right.
    hot = {"temperature": 5, "presence_penalty": -25}
    requests = [
        replace(own, sampler=replace(own.sampler, **hot), max_tokens=20) for own in requests
    ]
    replies, events = run_with_faults(drafting(folder, asked, tokens=256), requests, rng)
    assert replies == tokens_of(OnTensors(folder, "torch").run(requests))
    assert set(+events) >= {"before", "after", "late_masks", "relative", "accepted"}


@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_a_head_guesses_as_the_reference_does_and_no_state_leaves_the_device(head, method):
    reference, folder, asked = head(method)
    request = Request(token_ids(9), GREEDY, max_tokens=16)
    (reply,) = tokens_of(Offline(folder, "float32", threads=1).run([request]))
    engine, truth = drafting(folder, asked, runs_ahead=False), request.prompt + reply
    engine.backend.streams = engine.runner._proposer._backend.streams = None
    seen = record_guesses(engine, truth)
    engine.run([request])
    assert max(map(len, seen.values())) == 3
    assert seen == {n: reference.guesses(truth[:n], len(own)) for n, own in seen.items()}


@pytest.fixture
def events(monkeypatch):
    """A letter for each forward pass that is queued, and for each wait for the device."""
    events, download, forward = [], Accelerator.download, Passes.forward

    def noted(self, tensor):
        result = download(self, tensor)
        return lambda: (events.append("w"), result())[1]

    monkeypatch.setattr(Accelerator, "download", noted)
    monkeypatch.setattr(Passes, "forward", lambda *given: (events.append("f"), forward(*given)))
    return events


def queue_two(engine, events):
    engine.scheduler.add(Request([1, 2, 3], GREEDY, 20))
    queued = [engine.runner.queue(make_step(engine.scheduler.schedule())) for _ in range(2)]
    return "".join(events), [len(next(drawn).guesses) for drawn in queued]


def test_a_round_of_guesses_is_queued_before_the_one_before_is_read(tiny, events):
    assert queue_two(drafting(tiny), events) == ("ff" + "ww" + "ffwfww", [0, 3])


def test_a_doubted_guess_costs_one_round_more_and_is_the_last(tiny, events):
    engine = drafting(tiny, {"model": str(tiny), "num_speculative_tokens": 5})
    plan = engine.scheduler._drafts.plan

    def doubting(sequence, *sizes):
        counts = plan(sequence, *sizes)
        sequence.drafts.least_chance = 1.0
        return counts

    engine.scheduler._drafts.plan = doubting
    assert queue_two(engine, events) == ("ff" + "ww" + "ffww", [0, 1])


@pytest.mark.parametrize("asked", [NGRAM, None], ids=["no match", "a resting draft"])
def test_the_worker_does_not_wait_while_there_is_nothing_to_guess(tiny, events, asked):
    engine = drafting(tiny, asked, draft_costs=DraftCosts(10))
    assert queue_two(engine, events)[0] == "ff"


@pytest.mark.parametrize("name, asked", [("llama", NGRAM), ("llama", None), ("mistral", None)])
def test_a_step_sends_and_uploads_as_much_at_any_context(family, monkeypatch, name, asked):
    """Every layer of Mistral has a window, so no table of its keeps every position."""
    uploads, upload = [], Processor.upload

    def counted(self, *arrays):
        uploads.append(sum(each.nbytes for each in arrays))
        return upload(self, *arrays)

    def largest(context):
        engine, encoder, sizes = drafting(family(name)[0], asked), StepEncoder(), []
        execute = engine.runner.execute

        def measured(step):
            uploads.clear()
            sent, results = len(wire.encode(encoder.encode(step))), execute(step)
            sizes.append((sent, sum(uploads)))
            return results

        engine.runner.execute = measured
        sampler = replace(LOOPING, temperature=0, presence_penalty=-99, frequency_penalty=-99)
        _, drafts = run_ahead(engine, [Request(token_ids(context), sampler, 70)])
        assert drafts > 20
        return [max(column) for column in zip(*sizes[-8:], strict=True)]

    monkeypatch.setattr(Processor, "upload", counted)
    (sent, uploaded), (sent_later, uploaded_later) = largest(256), largest(512)
    assert sent_later == sent and abs(uploaded_later - uploaded) < 256
