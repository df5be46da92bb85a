import json
import shutil

import pytest
import torch

from stanchion.checkpoint import tensors as checkpoint
from stanchion.types.errors import StartupError
from tests.support.offline import Offline
from tests.support.tiny import edit_json, edit_tensors, largest_gap, reference_scores, token_ids

IDS = token_ids(100)
NORM = "model.norm.weight"
KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda t: t.pop(KEYS), f"lacks the tensor {KEYS}"),
        (lambda t: t.update(extra=torch.zeros(1)), "the model lacks: extra"),
        (lambda t: t.update({NORM: torch.zeros(5)}), rf"{NORM} has shape \[5\].* \[72\]"),
        (lambda t: t.update({KEYS: t[KEYS].double()}), f"{KEYS} has the unsupported type"),
    ],
)
def test_wrong_tensors_are_refused_by_name(folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises(StartupError, match=message):
        Offline(folder)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"architectures": ["MambaForCausalLM"]}, "unsupported architecture MambaForCausalLM"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "72"}, "hidden_size must be of type int"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_a_wrong_config_is_refused_by_name(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        Offline(folder)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(StartupError, match=r"model\.safetensors is damaged"):
        Offline(folder)


def test_a_missing_shard_is_refused(family, tmp_path):
    folder = shutil.copytree(family("llama-sharded-float32")[0], tmp_path / "model")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(StartupError, match=f"{shard.name} is missing"):
        Offline(folder)


def test_both_spellings_of_rope_give_the_same_bits(family, tmp_path):
    new, _ = family("rope-linear")
    old = shutil.copytree(new, tmp_path / "model")
    scaling = {"type": "linear", "factor": 4}
    edit_json(old / "config.json", rope_parameters=None, rope_theta=10000, rope_scaling=scaling)
    assert Offline(old).scores(IDS) == Offline(new).scores(IDS)


def test_slices_and_mixed_types_change_no_bit(tiny, folder, monkeypatch):
    wanted = Offline(tiny).scores(IDS)
    monkeypatch.setattr(checkpoint, "SLICE_VALUES", 500)
    edit_tensors(folder, lambda t: t.update({KEYS: t[KEYS].float()}))
    assert Offline(folder).scores(IDS) == wanted


def test_a_stored_head_overrules_tying_only_if_it_differs(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    untied = Offline(folder, "float32")
    assert largest_gap(untied.scores(IDS), reference_scores(folder, IDS)) < 3e-4
    copy = lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()})  # noqa: E731
    edit_tensors(folder, copy)
    assert Offline(folder).device.weight_bytes < untied.device.weight_bytes


def test_the_prediction_layer_is_skipped_but_no_layer_past_it(family, tmp_path):
    original, _ = family("deepseek-v3")
    folder = shutil.copytree(original, tmp_path / "model")
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    edit_tensors(folder, lambda t: t.update({"model.layers.2.eh_proj.weight": torch.ones(1)}))
    assert Offline(folder).scores(IDS) == Offline(original).scores(IDS)
    edit_tensors(folder, lambda t: t.update({"model.layers.3.eh_proj.weight": torch.ones(1)}))
    with pytest.raises(StartupError, match=r"lacks: model\.layers\.3"):
        Offline(folder)


def test_experts_that_are_not_chosen_are_not_read(family, tmp_path):
    def shun(tensors):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][5] = -100

    def spoil(tensors):
        tensors["model.layers.1.mlp.experts.5.up_proj.weight"][:] = float("nan")

    folder = shutil.copytree(family("deepseek-v3")[0], tmp_path / "model")
    edit_tensors(folder, shun)
    wanted = Offline(folder).scores(IDS)
    edit_tensors(folder, spoil)
    assert Offline(folder).scores(IDS) == wanted


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek-v3", {"n_group": 5}, "n_group"),
        ("deepseek-v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("qwen3-moe", {"num_experts_per_tok": 8}, "num_experts_per_tok"),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("dual-chunk", {"dual_chunk_attention_config": {"chunk_size": 8}}, "local_size"),
    ],
)
def test_an_unsupported_variant_is_refused_by_name(family, tmp_path, name, changes, message):
    folder = shutil.copytree(family(name)[0], tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        Offline(folder)


def test_the_config_keys_of_transformers_4_give_the_same_bits(family, tmp_path):
    for name in ("deepseek-v3", "qwen3-moe"):
        new, _ = family(name)
        old = shutil.copytree(new, tmp_path / name)
        config = json.loads((new / "config.json").read_text())
        rope = config["rope_parameters"]
        rope["type"] = rope.pop("rope_type")
        edit_json(
            old / "config.json",
            rope_parameters=None,
            rope_theta=rope.pop("rope_theta"),
            rope_scaling=rope if rope["type"] == "yarn" else None,
            num_local_experts=None,
            num_experts=config.get("num_local_experts", config.get("num_experts")),
        )
        assert Offline(old).scores(IDS) == Offline(new).scores(IDS)
