import pytest

from stanchion.core.constraints import OnlyTokens
from stanchion.ops.tensors import batch
from stanchion.ops.torch import attention as torch_attention
from stanchion.ops.triton import attention as triton_attention
from stanchion.types.config import Speculation
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, Sampler, Step
from tests.accelerators.support import OnTensors, on_both
from tests.support.families import FAMILIES, QUANTISED, WIDE
from tests.support.offline import Offline
from tests.support.tiny import edit_tensors, largest_gap, make_checkpoint, token_ids

# The interpreter gets enough tokens for three dual chunks, and no more.
IDS = {"torch": token_ids(530), "triton": token_ids(77)}


@on_both
@pytest.mark.parametrize("name", [*FAMILIES, *QUANTISED])
def test_scores_match_the_reference(family, name, backend):
    folder, reference = family(name)
    ids = IDS[backend]
    assert largest_gap(OnTensors(folder, backend).scores(ids), reference(ids)) < 3e-4


@pytest.mark.parametrize(
    "backend, dtype", [("torch", "bfloat16"), ("torch", "half"), ("triton", "half")]
)
def test_dtype_sets_the_activations_and_the_cache(family, backend, dtype):
    (folder, reference), ids = family("qwen2"), token_ids(30)
    engine = OnTensors(folder, backend, {"dtype": dtype})
    bound = 0.02 if dtype == "half" else 0.2
    assert 1e-4 < largest_gap(engine.scores(ids), reference(ids)) < bound
    assert engine.device.cache_bytes_per_token == 192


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
@pytest.mark.parametrize("name", ["dual-chunk", "awq-64-deepseek"])
def test_an_empty_pass_runs_every_op_on_no_rows(family, name, backend):
    engine = OnTensors(family(name)[0], backend)
    assert engine.runner.execute(Step([], [])) == []
    before = engine.backend.progress
    engine.backend.forward([])
    assert list(engine.backend.draw([], [])) == []
    assert engine.backend.progress > before + 8
    assert all(layer.keys.isnan().all() for layer in engine.backend.layers)


def mixed_requests():
    stem, few = token_ids(70), (OnlyTokens([5]),)
    warm = Sampler(seed=1, temperature=0.8, top_k=30, top_p=0.9, frequency_penalty=0.1)
    return [
        Request(stem, GREEDY, 5, constraints=few, top_logprobs=2),
        Request([*stem[:66], 9], warm, 2),
        Request(stem[:3], warm, 2, prompt_logprobs=1),
    ]


MIXED = {"step_tokens": 29, "speculation": Speculation(3, 1, 2)}


@pytest.mark.parametrize("name", ["dual-chunk", "deepseek-v3"])
def test_features_change_no_bit_of_the_triton_kernels(family, name, monkeypatch):
    for module in (batch, triton_attention):
        monkeypatch.setattr(module, "SEGMENT", 64)  # so that short prompts cross one
    folder, _ = family(name)
    plain = OnTensors(folder, "triton", prefix_caching=False)
    wanted = [plain.run([request])[0] for request in mixed_requests()]
    engine = OnTensors(folder, "triton", **MIXED)
    assert engine.run(mixed_requests()) == wanted
    assert engine.stats.prefix_hits and engine.stats.prefill_chunks and engine.stats.accepted_tokens


@pytest.mark.parametrize("name", ["dual-chunk", "mistral", "deepseek-v3", "qwen3-moe"])
def test_the_torch_kernels_give_the_native_tokens_in_mixed_steps(family, name, monkeypatch):
    monkeypatch.setattr(torch_attention, "BLOCK_VALUES", 1)  # so that keys come in several blocks
    folder, _ = family(name)
    wanted = [row for rows in Offline(folder, "float32").run(mixed_requests()) for row in rows]
    engine = OnTensors(folder, "torch", **MIXED)
    got = [row for rows in engine.run(mixed_requests()) for row in rows]
    assert [(row.token, row.top_ids) for row in got] == [(r.token, r.top_ids) for r in wanted]
    assert largest_gap([row.logprob for row in got], [row.logprob for row in wanted]) < 3e-4
    assert engine.stats.prefix_hits and engine.stats.prefill_chunks and engine.stats.drafts
