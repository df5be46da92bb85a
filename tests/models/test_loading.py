import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stanchion.types.errors import StartupError
from stanchion.worker import checkpoint
from tests.support.offline import Offline
from tests.support.tiny import edit_json, largest_gap, reference_scores, token_ids

IDS = token_ids(100)
NORM = "model.norm.weight"
KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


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
    monkeypatch.setattr(checkpoint, "SLICE_BYTES", 1000)
    edit_tensors(folder, lambda t: t.update({KEYS: t[KEYS].float()}))
    assert Offline(folder).scores(IDS) == wanted


def test_a_stored_head_overrules_tying_only_if_it_differs(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    untied = Offline(folder, "float32")
    assert largest_gap(untied.scores(IDS), reference_scores(folder, IDS)) < 3e-4
    copy = lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()})  # noqa: E731
    edit_tensors(folder, copy)
    assert Offline(folder).device.weight_bytes < untied.device.weight_bytes
