"""Each format gives exactly the weights that its writer meant, and keeps them small."""

import json
import shutil

import numpy as np
import pytest
import torch

from stanchion.checkpoint import tensors
from stanchion.checkpoint.formats.methods import Method
from stanchion.checkpoint.identity import identify, open_model
from stanchion.checkpoint.matrices import FLOAT32, MXFP4, NVFP4, Format
from stanchion.types.errors import StartupError
from tests.checkpoint.reading import read_linears
from tests.support.families import FAMILIES, WIDE
from tests.support.quantised import BY_16, BY_32, modelopt_nvfp4, quantise
from tests.support.tiny import edit_json, edit_tensors, make_checkpoint

DOWN = "model.layers.0.mlp.down_proj"
KEYS = "model.layers.0.self_attn.k_proj"


def compressed(scheme):
    return {"method": "compressed", "scheme": scheme}


# How it is written, the model's widths, and the format in memory of the first MLP's output.
CASES = {
    "fp8 by tensor": ({"method": "fp8-tensor"}, {}, Format("fp8", 224)),
    "fp8 as Mistral names it": ({"method": "fp8-mistral"}, {}, Format("fp8", 224)),
    "fp8 by block": ({"method": "fp8"}, {}, Format("fp8", 128)),
    "modelopt fp8": ({"method": "modelopt-fp8"}, {}, Format("fp8", 224)),
    "modelopt nvfp4": ({"method": "modelopt-nvfp4"}, BY_16, NVFP4),
    "desc_act": ({"method": "gptq", "group": 64, "desc_act": True}, {}, Format("int4", 64)),
    "FP8": (compressed("FP8"), {}, Format("fp8", 224)),
    "FP8_DYNAMIC": (compressed("FP8_DYNAMIC"), {}, Format("fp8", 224)),
    "FP8_BLOCK": (compressed("FP8_BLOCK"), {}, Format("fp8", 128)),
    "W8A8": (compressed("W8A8"), {}, Format("int8", 224)),
    "W8A16": (compressed("W8A16"), BY_32, Format("int8", 32)),
    "W4A16": (compressed("W4A16"), BY_32, Format("int4", 32)),
    "W4A16_ASYM": (compressed("W4A16_ASYM"), BY_32, Format("int4", 32)),
    "NVFP4": (compressed("NVFP4"), BY_16, NVFP4),
    "MXFP4": (compressed("MXFP4"), BY_32, MXFP4),
}


def write(folder, case):
    how, widths, _ = CASES[case]
    twin = make_checkpoint(folder / "twin", **WIDE | widths)
    return quantise(twin, folder / "quantised", **how)


def assert_means_its_twin(folder):
    got, wanted = read_linears(folder), read_linears(folder.with_name("twin"))
    assert got.keys() == wanted.keys()
    for name in got:
        np.testing.assert_allclose(got[name][1], wanted[name][1], 1e-6, 0, err_msg=name)
    return {name: format for name, (format, _) in got.items()}


@pytest.mark.parametrize("case", CASES)
def test_a_format_is_read_exactly_and_kept(case, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "SLICE_VALUES", 2000)  # slices cut through words and blocks
    formats = assert_means_its_twin(write(tmp_path, case))
    assert formats[DOWN] == CASES[case][2]
    assert not any(format.is_float for name, format in formats.items() if name.endswith("_proj"))


def test_stacked_mxfp4_experts_are_read_exactly_and_kept(tmp_path):
    twin = make_checkpoint(tmp_path / "twin", **FAMILIES["gpt-oss"] | BY_32)
    formats = assert_means_its_twin(quantise(twin, tmp_path / "quantised", "mxfp4"))
    assert {format for name, format in formats.items() if ".experts." in name} == {MXFP4}


def test_each_module_has_a_format_of_its_own(tmp_path):
    twin = make_checkpoint(tmp_path / "twin", **WIDE | BY_16)
    folder, meant = quantise(twin, tmp_path / "quantised", "modelopt-fp8"), {}

    def mix(stored):
        for module in (DOWN, "lm_head"):
            packed, meant[f"{module}.weight"] = modelopt_nvfp4(stored[f"{module}.weight"].float())
            stored |= {f"{module}.{name}": tensor for name, tensor in packed.items()}
        stored[f"{KEYS}.k_scale"] = stored[f"{KEYS}.input_scale"].clone()

    edit_tensors(folder, mix)
    edit_tensors(twin, lambda stored: stored.update(meant))
    layers = {DOWN: {"quant_algo": "NVFP4"}, KEYS: {"quant_algo": "FP8"}}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_json(folder / "hf_quant_config.json", quantization=settings)
    formats = assert_means_its_twin(folder)
    assert formats[DOWN] == formats["lm_head"] == NVFP4
    assert formats[DOWN.replace(".0.", ".1.")].kind == "fp8"


def test_fused_modules_with_different_orders_are_widened(tmp_path):
    folder = write(tmp_path, "desc_act")
    queries = KEYS.replace("k_proj", "q_proj")
    before = read_linears(folder)[queries][1]
    edit_tensors(folder, lambda t: t.update({f"{KEYS}.g_idx": t[f"{KEYS}.g_idx"].flip(0)}))
    format, after = read_linears(folder)[queries]
    assert format == FLOAT32
    assert (after != before).any(axis=1).nonzero()[0].tolist() == list(range(144, 192))


@pytest.mark.parametrize(
    "case, change, message",
    [
        ("NVFP4", lambda t: t[f"{DOWN}.weight_global_scale"].zero_(), "global_scale is 0"),
        ("NVFP4", lambda t: t.pop(f"{DOWN}.weight_global_scale"), "lacks .*global_scale"),
        ("MXFP4", lambda t: t[f"{DOWN}.weight_scale"].fill_(255), "holds NaN"),
        ("W4A16_ASYM", lambda t: t.pop(f"{DOWN}.weight_zero_point"), "lacks .*zero_point"),
        (
            "modelopt nvfp4",
            lambda t: t.update({f"{DOWN}.pre_quant_scale": t["model.norm.weight"].clone()}),
            "the model lacks: .*pre_quant_scale",
        ),
    ],
)
def test_tensors_that_would_be_misread_are_refused(case, change, message, tmp_path):
    folder = write(tmp_path, case)
    edit_tensors(folder, change)
    with pytest.raises(StartupError, match=message):
        read_linears(folder)


def weights_of(**how):
    return {"config_groups": {"group_0": {"weights": how}}, "format": "pack-quantized"}


@pytest.mark.parametrize(
    "settings, message",
    [
        (weights_of(num_bits=3, group_size=32), "int3 weights by group are not supported"),
        (weights_of(num_bits=4, group_size=16), "group_size of 16"),
        ({"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"ignore": ["re:("]}, "not a regex"),
        ({"config_groups": {"group_0": []}}, "group_0 must be of type dict"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
    ],
)
def test_other_schemes_are_refused_from_the_config(tiny, tmp_path, settings, message):
    config = json.loads((tiny / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "compressed-tensors"} | settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=message):
        identify(tmp_path)


def test_gptq_may_leave_modules_out_but_not_change_their_settings():
    def method(dynamic):
        settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": dynamic}
        return Method.of({"quantization_config": settings})

    planned = method({"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}}).planned
    assert planned("model.layers.0.self_attn.q_proj") is None
    assert planned("model.layers.0.mlp.experts.0.up_proj") is not None
    with pytest.raises(StartupError, match="dynamic"):
        method({"+:.*attn.*": {"bits": 8}})


def test_what_a_writer_planned_for_the_cache_is_passed_over(family, tmp_path):
    folder = shutil.copytree(family("fp8-deepseek")[0], tmp_path / "model")
    extra = {f"{KEYS}.k_scale": torch.ones(1), f"{KEYS}.k_bias": torch.ones(1)}
    edit_tensors(folder, lambda stored: stored.update(extra))
    _, source = open_model(identify(folder), None)
    assert extra.keys() < source.tensors.keys()
