import os
import statistics
from unittest import mock

import pytest
import torch

from stanchion.backends.device import tiles
from stanchion.backends.torch import attention as torch_attention
from stanchion.backends.triton import attention as triton_attention
from stanchion.core.constraints import OnlyTokens
from stanchion.types.config import Speculation
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, Sampler, Step
from stanchion.types.worker import Grid
from tests.backends.device.support import IS_INTERPRETED, OnTensors, on_both, one_launch_at_a_time
from tests.support.families import FAMILIES, QUANTISED, WIDE
from tests.support.offline import Offline
from tests.support.ranks import QueuedCollectives
from tests.support.tiny import edit_tensors, largest_gap, make_checkpoint, token_ids

EVERY = [*FAMILIES, *QUANTISED]
# The interpreter is slow. These take every op and every option of one. INTERPRET_ALL=1 runs all.
INTERPRETED = [
    *("danube", "mistral-narrow", "dual-chunk", "qwen3.5-moe", "gemma4-edge", "gemma4-moe"),
    *("gpt-oss", "glm5", "minimax-m2", "nemotron-h-latent", "lfm2", "gpt2", "awq-64-deepseek"),
]
ON_TRITON = INTERPRETED if IS_INTERPRETED and not os.environ.get("INTERPRET_ALL") else EVERY


@pytest.mark.parametrize("name", EVERY)
def test_torch_scores_match_the_reference_whole_and_split(family, name):
    (folder, reference), ids = family(name), token_ids(300)
    wanted = reference(ids)
    assert largest_gap(OnTensors(folder, "torch").scores(ids), wanted) < 3e-4
    split = OnTensors(folder, "torch", grid=Grid(3, 2))
    assert largest_gap(split.scores(ids[:80]), wanted[:79]) < 3e-4


@pytest.mark.parametrize("name", ON_TRITON)
def test_triton_scores_match_the_reference(family, name):
    folder, reference = family(name)
    ids = token_ids(77 if name in ("dual-chunk", "glm5") else 45)  # past chunks, tops and windows
    assert largest_gap(OnTensors(folder, "triton").scores(ids), reference(ids)) < 3e-4


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-moe"])
def test_a_split_changes_no_bit_of_the_triton_kernels_in_16_bits(family, name, monkeypatch):
    folder, ids = family(name)[0], token_ids(7)
    settings, gathered, gather = {"dtype": "float16"}, set(), QueuedCollectives._all_gather

    def note_type(self, shares):
        gathered.update([shares.dtype] if shares[0].numel() > 1 else [])
        gather(self, shares)

    monkeypatch.setattr(QueuedCollectives, "_all_gather", note_type)
    with mock.patch("stanchion.checkpoint.precision.check_dtype"), one_launch_at_a_time():
        split = OnTensors(folder, "triton", settings, grid=Grid(2, 2)).scores(ids)
        assert split == OnTensors(folder, "triton", settings).scores(ids)
    assert gathered == {torch.float16, torch.float32}  # what only matmuls read travels narrow


@on_both
@pytest.mark.parametrize("name", ["qwen2", "deepseek-v3.2"])
def test_an_fp8_cache_is_a_quarter_of_float32_and_near_it(family, name, backend):
    (folder, reference), ids = family(name), token_ids(12)
    engine = OnTensors(folder, backend, {"kv_cache_dtype": "fp8"})
    gaps = [abs(a - b) for a, b in zip(engine.scores(ids), reference(ids), strict=True)]
    assert 1e-3 < statistics.median(gaps) < 0.1
    (group,) = engine.device.cache_groups
    assert sum(cache.numel() for cache in engine.caches) == 128 * group.page_bytes


@pytest.mark.parametrize(
    "backend, dtype", [("torch", "bfloat16"), ("torch", "half"), ("triton", "half")]
)
def test_dtype_sets_the_activations_and_the_cache(family, backend, dtype):
    (folder, reference), ids = family("qwen2"), token_ids(30)
    engine = OnTensors(folder, backend, {"dtype": dtype})
    bound = 0.02 if dtype == "half" else 0.2
    assert 1e-4 < largest_gap(engine.scores(ids), reference(ids)) < bound
    assert engine.device.cache_groups[0].page_bytes == 8 * 192


@on_both
def test_a_residual_past_the_range_of_float16_stays_finite(tmp_path, backend):
    def enlarge(tensors):
        tensors["model.embed_tokens.weight"].fill_(60000)
        for name in tensors:
            if name.endswith("o_proj.bias"):
                tensors[name].fill_(60000)

    edit_tensors(make_checkpoint(tmp_path, attention_bias=True), enlarge)
    got = OnTensors(tmp_path, backend, {"dtype": "float16"}).scores(token_ids(5))
    assert largest_gap(got, Offline(tmp_path, "float32").scores(token_ids(5))) < 0.02


@on_both
@pytest.mark.parametrize("method, share", [("int8", 0.6), ("int4", 0.45)])
def test_weights_quantised_at_load_stay_small(tmp_path, backend, method, share):
    folder, ids = make_checkpoint(tmp_path, **WIDE), token_ids(9)
    engine = OnTensors(folder, backend, {"quantization": method})
    wanted = Offline(folder, "float32", quantization=method).scores(ids)
    assert largest_gap(engine.scores(ids), wanted) < 3e-4
    halves = OnTensors(folder, backend, {"dtype": "half"})
    assert engine.device.weight_bytes < share * halves.device.weight_bytes


@on_both
@pytest.mark.parametrize("name", ["dual-chunk", "glm5", "qwen3.5-moe"])
def test_an_empty_pass_runs_every_op_on_no_rows(family, name, backend):
    engine = OnTensors(family(name)[0], backend)
    assert engine.runner.execute(Step([], [])) == []
    before = engine.backend.progress
    engine.backend.forward([])
    assert list(engine.backend.draw([], [])) == []
    assert engine.backend.progress > before + 8
    assert all(cache.isnan().all() for cache in engine.caches)


def mixed_requests():
    stem, few = token_ids(72), (OnlyTokens([5]),)
    warm = Sampler(seed=1, temperature=0.8, top_k=30, top_p=0.9, frequency_penalty=0.1)
    return [
        Request(stem, GREEDY, 5, constraints=few, top_logprobs=2),
        Request([*stem[:66], 9], warm, 2),
        Request(stem[:3], warm, 2, prompt_logprobs=1),
    ]


MIXED = {"step_tokens": 29, "speculation": Speculation(3, 1, 2)}


def assert_same_bits(engine, plain):
    assert engine.run(mixed_requests()) == [plain.run([own])[0] for own in mixed_requests()]
    assert engine.stats.prefix_hits and engine.stats.prefill_chunks and engine.stats.accepted_tokens


@pytest.mark.parametrize("name", ["dual-chunk", "deepseek-v3.2", "qwen3.5", "gpt-oss"])
def test_features_change_no_bit_of_the_triton_kernels(family, name, monkeypatch):
    for module in (tiles, triton_attention):
        monkeypatch.setattr(module, "SEGMENT", 64)  # so that short prompts cross one
    folder, _ = family(name)
    plain = OnTensors(folder, "triton", prefix_caching=False)
    assert_same_bits(OnTensors(folder, "triton", **MIXED), plain)


@pytest.mark.skipif(IS_INTERPRETED, reason="the interpreter lacks bfloat16")
@pytest.mark.parametrize("name", EVERY)
def test_bfloat16_on_tensor_cores_is_as_near_as_pytorch_and_keeps_its_bits(family, name):
    (folder, reference), ids, settings = family(name), token_ids(600), {"dtype": "bfloat16"}
    plain, wanted = OnTensors(folder, "triton", settings, prefix_caching=False), reference(ids)
    ours, theirs = (
        statistics.median(abs(a - b) for a, b in zip(own.scores(ids), wanted, strict=True))
        for own in (plain, OnTensors(folder, "torch", settings))
    )
    assert ours < 2 * theirs
    assert_same_bits(OnTensors(folder, "triton", settings, **MIXED), plain)


@pytest.mark.parametrize("name", ["dual-chunk", "gpt-oss", "glm5", "qwen3.5-moe", "nemotron-h"])
def test_the_torch_kernels_give_the_tokens_of_solo_runs_in_mixed_steps(family, name, monkeypatch):
    monkeypatch.setattr(torch_attention, "BLOCK_VALUES", 1)  # so that keys come in several blocks
    folder, _ = family(name)
    plain = OnTensors(folder, "torch", prefix_caching=False)
    wanted = [row for request in mixed_requests() for row in plain.run([request])[0]]
    engine = OnTensors(folder, "torch", **MIXED)
    got = [row for rows in engine.run(mixed_requests()) for row in rows]
    assert [(row.token, row.top_ids) for row in got] == [(r.token, r.top_ids) for r in wanted]
    assert largest_gap([row.logprob for row in got], [row.logprob for row in wanted]) < 3e-4
    assert engine.stats.prefix_hits and engine.stats.prefill_chunks and engine.stats.drafts
