"""`stanchion serve` on each back end, alone and split over gloo."""

import json
import re

import pytest

from stanchion.types.worker import Grid
from tests.backends.device import broken_device
from tests.backends.device.support import OnTensors, on_both
from tests.support.server import serve
from tests.support.tiny import largest_gap, make_checkpoint, token_ids

IDS = token_ids(14)
ON_CPU = ("--device", "cpu", "--dtype", "float32", "--max-model-len", 18, "--threads", 1)
SPLITS = {"alone": (), "tensor": ("-tp", 2), "pipeline": ("-pp", 2)}


@on_both
@pytest.mark.parametrize("split", SPLITS)
def test_a_server_scores_as_the_reference_does(family, backend, split):
    folder, reference = family("qwen2")
    with serve(folder, "--backend", backend, *ON_CPU, *SPLITS[split]) as server:
        fields = {"prompt": IDS, "max_tokens": 3, "ignore_eos": True, "temperature": 1, "seed": 1}
        choice = server.choice(**fields, echo=True, logprobs=0, return_token_ids=True)
        assert f"on the {backend} back end" in server.log()
        assert server.log().count("cannot promise equal bits") == (backend == "torch")
        assert bool(server.metric("stanchion:rows_run_ahead_total")) == (split != "pipeline")
        assert len(server.workers()) == (1 if split == "alone" else 2)
    scores = choice["logprobs"]["token_logprobs"][1:]
    assert largest_gap(scores, reference(IDS + choice["token_ids"])) < 1e-3
    if backend == "triton":
        assert scores == OnTensors(folder, backend).scores(IDS + choice["token_ids"])


@pytest.mark.parametrize("split", ["alone", "tensor"])
def test_constrained_rows_run_ahead_and_keep_to_their_constraints(tiny, split):
    fields = {"prompt": IDS[:3], "max_tokens": 12, "temperature": 1, "seed": 1, "n": 3}
    with serve(tiny, "--backend", "torch", *ON_CPU, *SPLITS[split]) as server:
        reply = server.complete(**fields, structured_outputs={"regex": "(a[0-9]b[x-z]){99}"})
        assert server.metric("stanchion:rows_run_ahead_total") >= 3 * 10
    for choice in reply["choices"]:
        assert re.fullmatch("(a[0-9]b[x-z]){3,}a?[0-9]?b?", choice["text"])


@pytest.mark.parametrize("split", ["alone", "tensor"])
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_drafts_run_ahead_and_change_no_token(tiny, tmp_path, split, method):
    fields = {"prompt": IDS[:2], "max_tokens": 16, "temperature": 1, "seed": 1, "ignore_eos": True}
    fields |= {"logit_bias": {"5": 9}, "bad_words": ["ab"], "return_token_ids": True}
    asked = {"method": method, "num_speculative_tokens": 2}
    draft = make_checkpoint(tmp_path, num_hidden_layers=1, hidden_size=12, intermediate_size=8)
    asked |= {"prompt_lookup_max": 1} if method == "ngram" else {"model": str(draft)}
    flags = "--speculative-config", json.dumps(asked), *SPLITS[split]
    with serve(tiny, *ON_CPU) as native:
        wanted = native.choice(**fields)["token_ids"]
    with serve(tiny, "--backend", "torch", *ON_CPU, *flags) as server:
        assert server.choice(**fields)["token_ids"] == wanted
        accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
        # Each step after the first gave one token of its own, and has one row that is no draft.
        assert server.metric("stanchion:rows_run_ahead_total") > 15 - accepted and accepted


def test_a_device_error_restarts_the_worker_and_fails_only_its_request(tiny):
    command = (*broken_device.COMMAND, "serve")
    with serve(tiny, "--backend", "torch", *ON_CPU, command=command) as server:
        before = server.choice(prompt=IDS[:5])
        reply = server.try_complete(prompt=broken_device.POISON)
        assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
        assert "illegal memory access" in reply.text
        assert server.metric("stanchion:worker_restarts_total") == 3
        assert server.choice(prompt=IDS[:5]) == before


@pytest.mark.parametrize("name", ["llama-tied-float16", "qwen3.5-moe", "awq-64-deepseek"])
def test_ranks_with_no_shares(family, name):
    folder, reference = family(name)
    engine = OnTensors(folder, "torch", grid=Grid(8, 2))
    assert largest_gap(engine.scores(IDS), reference(IDS)) < 3e-4
