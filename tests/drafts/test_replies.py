"""Replies keep their bits, whatever drafts for them and whatever else is on."""

import os
from dataclasses import replace

import pytest

from stanchion.checkpoint.adapters import read_adapter
from stanchion.checkpoint.config import read_config
from stanchion.core.config import DraftCosts
from stanchion.core.constraints import BadWords, OnlyTokens
from stanchion.models import build_model
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, NOT_FINITE, Drawn, Sampler
from stanchion.types.transfer import Stores
from stanchion.types.worker import Grid
from tests.support.adapters import make_adapter
from tests.support.offline import Offline
from tests.support.server import eventually, serve
from tests.support.tiny import make_checkpoint, token_ids

INT4 = {"method": "draft_model", "quantization": "int4"}


def make_requests():
    """Hot enough that a random head, with the same noise, is often right."""
    narrow = (OnlyTokens(range(5, 40)), BadWords([[5, 6]]))
    for index, shared in enumerate([1, 33, 33, 100, 110, 250]):
        sampler = Sampler(seed=1, choice=index, temperature=4, prompt_length=shared)
        yield Request(
            token_ids(250)[:shared],
            replace(sampler, repetition_penalty=1.2, top_p=0.9) if index % 2 else sampler,
            max_tokens=60 if shared > 200 else 90,
            constraints=narrow if index == 2 else (),
            top_logprobs=2,
            prompt_logprobs=1 if index == 3 else None,
        )


REQUESTS = list(make_requests())


def plain(folder, requests=REQUESTS, **settings):
    return Offline(folder, threads=1, prefix_caching=False, **settings).run(requests)


def check_cramped(drafting, folder, config, **settings):
    engine = drafting(folder, config, step_tokens=37, tokens=320, **settings)
    engine.spoil_cache()
    assert engine.run(REQUESTS) == plain(folder)
    stats = engine.stats
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert stats.prefix_hits and stats.prefill_chunks and stats.preemptions


@pytest.mark.parametrize("name", ["glm5", "qwen3.5-moe", "eagle3"])
def test_a_head_changes_no_bit(head, drafting, name):
    check_cramped(drafting, *head(name)[1:])


@pytest.mark.parametrize(
    "target, draft, grid",
    [("qwen3.5", "llama", None), ("llama", "qwen3.5", None), ("llama", "gemma3", Grid(2, 2))],
    ids=str,
)
def test_a_draft_model_with_other_kinds_of_cache_changes_no_bit(
    family, drafting, target, draft, grid
):
    config = INT4 | {"model": str(family(draft)[0])}
    check_cramped(drafting, family(target)[0], config, grid=grid)


def test_an_adapter_keeps_its_bits(tiny, drafting, tmp_path):
    make_adapter(tiny, tmp_path)
    adapter = read_adapter(tmp_path, build_model(read_config(tiny)))
    requests = [REQUESTS[1], replace(REQUESTS[1], adapter=adapter)]
    engine = drafting(tiny, INT4, adapter_slots=1)
    base, tuned = engine.run(requests)
    assert [base, tuned] == plain(tiny, requests, adapter_slots=1) and base != tuned
    assert engine.stats.accepted_tokens


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_restored_pages_bring_the_drafts_part_back(family, drafting, name):
    folder, stores = family(name)[0], Stores(memory_bytes=1 << 26)
    engine = drafting(folder, {"model": str(folder)}, stores=stores)
    wanted = engine.run(REQUESTS[-1:])
    engine.transfer(is_last=True)
    engine.scheduler.reset_prefix_cache()
    proposer = engine.runner._proposer
    ledgers = [proposer._ledger._pages] if name == "llama" else []
    for memory in proposer._backend.cache_memory + ledgers:
        memory[:] = 0
    assert engine.run(REQUESTS[-1:]) == wanted and engine.scheduler.offload.stats.hits
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens > 60


def test_a_draft_that_raises_costs_only_its_drafts(tiny, drafting, caplog):
    engine = drafting(tiny, INT4)
    backend, calls = engine.runner._proposer._backend, []

    def forward(spans, given, sound=backend.forward):
        calls.append(spans)
        return 1 / 0 if len(calls) % 4 == 0 else sound(spans, given)

    backend.forward = forward
    assert engine.run(REQUESTS) == plain(tiny)
    assert engine.stats.accepted_tokens and caplog.text.count("The draft failed") == 1


def test_a_draft_whose_logits_are_not_finite_guesses_nothing(head, drafting):
    _, folder, config = head("eagle3")
    engine = drafting(folder, config)
    streams = engine.runner._backend.streams
    engine.runner._backend.streams = lambda rows: streams(rows) * float("nan")
    assert engine.run(REQUESTS) == plain(folder)
    assert not engine.stats.draft_tokens


@pytest.mark.parametrize("fault", ["raises", "is not finite"])
def test_a_draft_that_always_fails_is_soon_left_alone(tiny, drafting, fault):
    engine = drafting(tiny, INT4, balance_rows=10, draft_costs=DraftCosts(0.2))
    calls, request = [], Request(token_ids(9), GREEDY, max_tokens=100)

    def draw(rows, draws):
        calls.append(rows)
        return 1 / 0 if fault == "raises" else [Drawn(NOT_FINITE, float("nan"), 0, [], [])]

    engine.runner._proposer._backend.draw = draw
    assert engine.run([request]) == plain(tiny, [request])
    assert 0 < len(calls) < 20 and not engine.stats.draft_tokens


def test_a_restarted_worker_drafts_again_and_only_from_the_same_files(tiny, server, tmp_path):
    request = {"max_tokens": 40, "temperature": 2, "seed": 3, "n": 2, "ignore_eos": True}
    request |= {"structured_outputs": {"regex": "[ -~]{200}"}, "logprobs": 1}
    wanted = server.complete(**request)["choices"]
    small = {"num_hidden_layers": 1, "hidden_size": 12, "intermediate_size": 8}
    draft = make_checkpoint(tmp_path, **small)
    flags = "-sc.model", draft, "-sc.num_speculative_tokens", 3
    with serve(tiny, "--threads", 1, *flags) as drafting:
        counts = [0]
        for _ in range(2):
            assert drafting.complete(**request)["choices"] == wanted
            drafting.complete(max_tokens=40, temperature=2, seed=0, ignore_eos=True)
            counts.append(drafting.metric("vllm:spec_decode_num_accepted_tokens_total"))
            if len(counts) == 3:
                os.utime(draft / "model.safetensors", ns=(1, 1))
            (worker,) = drafting.workers()
            worker.kill()
        assert counts[0] < counts[1] < counts[2] and "never guess" not in drafting.log()
        eventually(lambda: "is not the file that this engine started with" in drafting.log())
        assert f"the draft {draft} cannot be used" in drafting.log()
