"""LoRA below the API: scores against PEFT, and bits against a run alone."""

import math
import tracemalloc
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from stanchion.checkpoint import adapters as reader
from stanchion.checkpoint.adapters import read_adapter
from stanchion.checkpoint.config import read_config
from stanchion.models import build_model
from stanchion.types.errors import StartupError
from stanchion.types.request import Request
from stanchion.types.speculation import Speculation
from stanchion.types.step import GREEDY, Sampler
from stanchion.types.worker import Grid
from tests.support.adapters import make_adapter
from tests.support.dual_chunk import score_in_dual_chunks
from tests.support.families import FAMILIES
from tests.support.offline import Offline
from tests.support.tiny import edit_json, edit_tensors, largest_gap, make_checkpoint, token_ids

IDS = token_ids(70)  # past phi3-longrope's 64, where transformers too takes the long factors
ALL = {"target_modules": "all-linear"}
MLP = ["gate_proj", "up_proj", "down_proj"]
FUSED = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
UNGATED = {"target_parameters": ["experts.up_proj", "experts.down_proj"]}
CASES = {
    "llama": ALL | {"r": 5, "use_rslora": True},
    "llama-biased": ALL | {"rank_pattern": {"k_proj": 1}, "alpha_pattern": {r"0\.mlp\.up_proj": 2}},
    "llama-tied-float16": {"target_modules": ["lm_head", "up_proj"]},
    "phi3": ALL,  # fused modules
    "qwen3.5": ALL,  # modules that the model takes apart
    "gpt2": ALL | {"fan_in_fan_out": True},
    "gemma4-edge": ALL,
    "nemotron-h": {"target_modules": ["in_proj", "q_proj", "up_proj"]},  # its root has two names
    "dual-chunk": ALL | {"oracle": score_in_dual_chunks},  # transformers would attend plainly
    "phi3-longrope": ALL,
    "deepseek-v3": ALL,  # kv_b_proj, the router and fused experts, whose first tensor has rank 8
    "deepseek-v2-lite": {"target_modules": ["kv_b_proj"], "r": 3},
    "qwen3-moe": {"target_modules": r".*\.[025]\.\w+_proj|.*3\.up_proj", "separate": MLP},
    "mixtral": ALL | {"alpha_pattern": {"gate.weight": 20}},  # transformers 5 renames its MLP
    "lfm2-moe": FUSED | {"use_rslora": True},
    "gpt-oss": FUSED | {"alpha_pattern": {"experts.down_proj": 3}},  # interleaved, inputs first
    "gemma4-moe": {"target_parameters": ["1.experts.gate_up_proj", "2.experts.down_proj"]},
    "nemotron-h-latent": UNGATED,
}


def read(base, folder):
    return read_adapter(folder, build_model(read_config(base)))


def scores(engine, adapter):
    (drawn,) = engine.run([Request(IDS, GREEDY, 0, prompt_logprobs=0, adapter=adapter)])
    return [row.logprob for row in drawn]


@pytest.mark.parametrize("name", CASES)
def test_an_adapter_scores_as_in_peft(family, tmp_path, name):
    base, _ = family(name)
    wanted = make_adapter(base, tmp_path, **CASES[name])(IDS)
    engine = Offline(base, "float32", threads=1, adapter_slots=1)
    assert largest_gap(scores(engine, read(base, tmp_path)), wanted) < 2e-3
    assert largest_gap(scores(engine, None), wanted) > 0.1


@pytest.mark.parametrize(
    ("name", "sizes", "settings", "version"),
    [
        ("qwen3-moe", {"moe_intermediate_size": 36}, FUSED, "0.19.1"),  # gate_up_proj is square
        ("qwen3-moe", {"moe_intermediate_size": 36}, FUSED | {"turned": True}, "0.18.1"),
        ("qwen3-moe", {}, FUSED | {"turned": True}, None),  # the shapes tell
        ("gpt-oss", {"intermediate_size": 72}, FUSED, "0.18.1"),  # down_proj is square
        ("gpt-oss", {"intermediate_size": 72}, FUSED | {"turned": True}, "0.19.0"),
    ],
)
def test_fused_experts_load_whichever_way_peft_saved_them(tmp_path, name, sizes, settings, version):
    base, folder = make_checkpoint(tmp_path, **FAMILIES[name] | sizes), tmp_path / "adapter"
    wanted = make_adapter(base, folder, **settings)(IDS)
    edit_json(folder / "adapter_config.json", peft_version=version)
    engine = Offline(base, "float32", threads=1, adapter_slots=1)
    assert largest_gap(scores(engine, read(base, folder)), wanted) < 2e-3


@pytest.mark.parametrize(
    ("name", "settings"),
    [("gptq", ALL), ("awq-64-deepseek", ALL), ("gptq-desc-act-experts", FUSED)],
)
def test_an_adapter_works_over_quantised_weights(family, tmp_path, name, settings):
    base, _ = family(name)
    wanted = make_adapter(base.parent / "twin", tmp_path, **settings)(IDS)
    engine = Offline(base, "float32", threads=1, adapter_slots=1)
    assert largest_gap(scores(engine, read(base, tmp_path)), wanted) < 2e-3


@pytest.mark.parametrize("name", ["llama", "deepseek-v3"])
@pytest.mark.parametrize("grid", [None, Grid(3, 2)], ids=str)
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_more_adapters_than_slots_share_steps_and_change_no_bit(
    family, tmp_path, name, grid, quantization
):
    tiny, adapters = family(name)[0], [None]
    few = {"target_modules": ["q_proj", "v_proj", "kv_b_proj"]}
    for seed, settings in enumerate([few, ALL, {"target_modules": MLP, "r": 16}]):
        make_adapter(tiny, tmp_path / str(seed), seed, **settings)
        adapters.append(read(tiny, tmp_path / str(seed)))
    base = [Request(IDS, GREEDY, 12), Request(IDS[:40], Sampler(seed=1, temperature=1), 20)]
    requests = [replace(request, adapter=adapter) for request in base for adapter in adapters]
    plain = {"threads": 1, "quantization": quantization, "prefix_caching": False}
    alone = Offline(tiny, adapter_slots=1, **plain)
    wanted = [alone.run([request])[0] for request in requests]
    assert [wanted[0], wanted[4]] == Offline(tiny, **plain).run(base)
    assert len({drawn[0].logprob for drawn in wanted}) == len(requests)

    features = {"step_tokens": 23, "speculation": Speculation(3, 1, 2), "adapter_slots": 2}
    engine = Offline(tiny, quantization=quantization, grid=grid, **features)
    assert engine.run(requests) == wanted
    assert engine.most_waiting and engine.stats.prefix_hits


def test_only_the_factors_are_read_and_kept(tiny, tmp_path):
    make_adapter(tiny, tmp_path)
    plain, frozen = read(tiny, tmp_path), {"lm_head.base_layer.weight": torch.zeros(1 << 22)}
    edit_tensors(tmp_path, lambda tensors: tensors.update(frozen))
    tracemalloc.start()
    padded, peak = read(tiny, tmp_path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert padded == plain and padded.weights == plain.weights and peak < 1 << 22


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16], ids=str)
def test_factors_of_16_bits_score_as_their_values_do(tiny, tmp_path, kind):
    make_adapter(tiny, tmp_path)
    engine, found = Offline(tiny, threads=1, adapter_slots=1), []
    for to in kind, torch.float32:
        edit_tensors(tmp_path, lambda all, to=to: all.update({n: t.to(to) for n, t in all.items()}))
        found.append(scores(engine, read(tiny, tmp_path)))
    assert found[0] == found[1] != scores(engine, None)


def test_an_untrained_adapter_changes_nothing(tiny, tmp_path):
    make_adapter(tiny, tmp_path)
    edit_tensors(tmp_path, lambda tensors: [t.zero_() for n, t in tensors.items() if "_B" in n])
    engine = Offline(tiny, threads=1, adapter_slots=1)
    assert scores(engine, read(tiny, tmp_path)) == scores(engine, None)


def spoil(tensors):
    next(iter(tensors.values()))[0, 0] = float("nan")


def leave_ungathered(tensors):
    tensors.update({name: torch.empty(0) for name in tensors})


@pytest.mark.parametrize(
    ("settings", "damage", "cause"),
    [
        ({"use_dora": True}, None, "use_dora is not supported"),
        ({"kasa_config": {}}, None, "kasa_config is not supported"),
        ({"monteclora_config": {}}, None, "monteclora_config is not supported"),
        ({"velora_config": {}}, None, "velora_config is not supported"),
        ({"modules_to_save": ["lm_head"]}, None, "lm_head.weight .* modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, None, "adapted embeddings"),
        ({"init_lora_weights": "pissa"}, None, "pissa changed the base model"),
        ({}, lambda f: edit_json(f / "adapter_config.json", peft_type="IA3"), "peft_type is IA3"),
        ({}, lambda f: edit_json(f / "adapter_config.json", lora_alpha=None), "lora_alpha"),
        ({}, lambda f: edit_json(f / "adapter_config.json", lora_alpha=math.inf), "lora_alpha"),
        ({}, lambda f: edit_tensors(f, spoil), "NaN"),
        ({}, lambda f: edit_tensors(f, leave_ungathered), "lora_A.weight is empty; gather"),
        ({}, lambda f: edit_tensors(f, dict.popitem), "one lora_A and one lora_B"),
        ({}, lambda f: (f / "adapter_model.safetensors").write_text("version 1"), "is damaged"),
        ({}, lambda f: (f / "adapter_model.safetensors").unlink(), "has no adapter_model"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tiny, tmp_path, settings, damage, cause):
    make_adapter(tiny, tmp_path, **settings)
    if damage:
        damage(tmp_path)
    with pytest.raises(StartupError, match=cause):
        read(tiny, tmp_path)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"embed_tokens": (1, 72, 333)}, "adapted embeddings"),  # and not the head, which is tied
        ({"layers.0.experts": (8, 40, 72)}, "down_proj have .* for each of 7 experts"),
        ({"layers.0.experts.7.up_proj": (1, 72, 40)}, "which this model lacks"),
        ({"layers.0.experts": (7, 40, 72), "layers.0.experts.1.down_proj": (1, 40, 72)}, "twice"),
        ({"layers.0.experts": (7 * 17, 40, 72)}, "its rank is 17"),
        ({"layers.0.experts": (7 * 16, 40, 72)}, "over 4 GiB"),
    ],
)
def test_factors_that_do_not_fit_are_refused(family, tmp_path, shapes, cause, monkeypatch):
    monkeypatch.setattr(reader, "MOST_BYTES", 10_000)
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 8, "target_parameters": 3}')
    factors = {}
    for module, (ranks, inputs, outputs) in shapes.items():
        factors[f"model.{module}.lora_A.weight"] = torch.ones(ranks, inputs)
        factors[f"model.{module}.lora_B.weight"] = torch.ones(outputs, ranks)
    save_file(factors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(StartupError, match=cause):
        read_adapter(tmp_path, build_model(read_config(family("gemma4-moe")[0])), max_rank=16)


def test_a_parameter_that_lies_inputs_first_is_adapted_as_peft_does(family, tmp_path):
    base, parameters = family("gpt2")[0], ["attn.c_proj.weight", "c_fc.weight"]
    wanted = make_adapter(base, tmp_path, target_modules=[], target_parameters=parameters)(IDS)
    engine = Offline(base, "float32", threads=1, adapter_slots=1)
    assert largest_gap(scores(engine, read(base, tmp_path)), wanted) < 1e-3
    assert largest_gap(scores(engine, None), wanted) > 0.01


def test_an_adapter_of_another_model_is_refused(tiny, family, tmp_path):
    make_adapter(tiny, tmp_path)
    with pytest.raises(StartupError, match="trained on another model"):
        read(family("danube")[0], tmp_path)
    with pytest.raises(StartupError, match="q_proj, which this model lacks"):
        read(family("gpt2")[0], tmp_path)
