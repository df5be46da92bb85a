import json
import shutil

import pytest
import torch

from stanchion.backends.native.kernels import chosen_instruction_set
from stanchion.checkpoint import tensors as checkpoint
from stanchion.types.errors import StartupError
from tests.support.families import WIDE
from tests.support.offline import Offline
from tests.support.quantised import quantise
from tests.support.tiny import (
    edit_json,
    edit_tensors,
    largest_gap,
    make_checkpoint,
    reference_scores,
    token_ids,
)

IDS = token_ids(100)
OUT = "model.layers.0.self_attn.o_proj"
DOWN = "model.layers.0.mlp.down_proj"


def mean_gap(got, wanted):
    return sum(abs(a - b) for a, b in zip(got, wanted, strict=True)) / len(wanted)


@pytest.fixture
def copy(family, tmp_path):
    return lambda name: shutil.copytree(family(name)[0], tmp_path / name)


@pytest.mark.parametrize("name", ["awq-128", "gptq", "gptq-8-bit-whole-rows", "ascend"])
def test_integer_weights_stay_small_and_round_their_inputs_by_default(family, name):
    folder, reference = family(name)
    engine, twin = Offline(folder), Offline(folder.with_name("twin"), product_dtype="float32")
    assert (
        5 * mean_gap(twin.scores(IDS), reference(IDS))
        < mean_gap(engine.scores(IDS), reference(IDS))
        < 0.05
    )
    assert engine.device.weight_bytes < 0.4 * twin.device.weight_bytes


def test_quantising_at_load_trades_size_for_error(tmp_path):
    folder = make_checkpoint(tmp_path, **WIDE)
    runs = [Offline(folder, quantization=method) for method in (None, "int8", "int4")]
    exact, eight, four = (mean_gap(run.scores(IDS), reference_scores(folder, IDS)) for run in runs)
    assert exact < eight < 0.05 < four < 0.5
    whole, eight, four = (run.device.weight_bytes for run in runs)
    stored = (folder / "model.safetensors").stat().st_size
    assert four < eight < 0.65 * stored
    assert (whole < 0.9 * stored) == chosen_instruction_set().startswith("avx")  # it is squeezed


@pytest.mark.parametrize("name", ["awq-32", "gptq", "fp8-deepseek", "ascend"])
def test_slices_that_cut_through_words_and_blocks_change_no_bit(family, name, monkeypatch):
    wanted = Offline(family(name)[0]).scores(IDS)
    monkeypatch.setattr(checkpoint, "SLICE_VALUES", 500)
    assert Offline(family(name)[0]).scores(IDS) == wanted


def test_older_awq_and_gptq_settings_files_are_read(family, copy):
    for name, file, settings in (
        ("awq-32", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64}),
    ):
        folder = copy(name)
        edit_json(folder / "config.json", quantization_config=None)
        (folder / file).write_text(json.dumps(settings))
        assert Offline(folder).scores(IDS) == Offline(family(name)[0]).scores(IDS)


def test_ascends_smoothing_biases_and_int64_scales_are_read(tmp_path):
    """The norm gets a bias, and the MLP's correction for it is stored only inside quant_bias."""
    twin = make_checkpoint(tmp_path / "twin", **WIDE)
    folder = quantise(twin, tmp_path / "quantised", "ascend")
    shift, biases = torch.randn(WIDE["hidden_size"]) / 2, {}

    def smooth(tensors):
        tensors["model.layers.0.post_attention_layernorm.bias"] = shift
        for module in ("model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"):
            step, levels = tensors[f"{module}.deq_scale"], torch.randint(-2000, 2000, (200,))
            tensors[f"{module}.quant_bias"] += levels.int()
            tensors[f"{module}.deq_scale"] = step.view(torch.int32).long()
            biases[module] = levels * step

    def fold(tensors):
        for name in [name for name in tensors if ".mlp." in name]:
            module, weight = name.removesuffix(".weight"), tensors[name]
            bias = biases[module] + weight @ shift if module in biases else torch.zeros(len(weight))
            tensors[f"{module}.bias"] = bias

    edit_tensors(folder, smooth)
    edit_tensors(twin, fold)
    edit_json(twin / "config.json", mlp_bias=True)
    scores = Offline(folder, "float32", quantization="ascend").scores(IDS)
    assert largest_gap(scores, reference_scores(twin, IDS)) < 3e-4


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("awq-32", {"version": "gemv"}, "version = 'gemv'"),
        ("awq-32", {"group_size": 16}, "group_size of 16"),
        ("awq-32", {"group_size": 64}, "qzeros has shape"),
        ("awq-32", {"quant_method": "bitsandbytes"}, "bitsandbytes is not supported"),
        ("gptq", {"bits": 3}, "bits = 3"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "gptq_v2"),
        ("fp8-deepseek", {"weight_block_size": [128, 100]}, "weight_block_size"),
        ("fp8-deepseek", {"weight_block_size": [64, 64]}, "weight_scale_inv has shape"),
        ("fp8-deepseek", {"fmt": "e5m2"}, "fmt = 'e5m2'"),
    ],
)
def test_an_unsupported_variant_is_refused_by_name(copy, name, changes, message):
    path = copy(name) / "config.json"
    edit_json(
        path, quantization_config=json.loads(path.read_text())["quantization_config"] | changes
    )
    with pytest.raises(StartupError, match=message):
        Offline(path.parent)


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("gptq", lambda t: t[f"{DOWN}.g_idx"][:3].fill_(1), "g_idx does not form groups"),
        ("awq-32", lambda t: t.pop(f"{DOWN}.scales"), f"lacks the tensor {DOWN}.scales"),
        ("fp8-deepseek", lambda t: t.pop(f"{OUT}.weight_scale_inv"), "lacks .*weight_scale_inv"),
        ("fp8-deepseek", lambda t: t[f"{OUT}.weight"].view(torch.uint8).fill_(255), "holds NaN"),
        ("ascend", lambda t: t[f"{DOWN}.weight_offset"].fill_(1), "weight_offset is not zero"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(copy, name, change, message):
    folder = copy(name)
    edit_tensors(folder, change)
    with pytest.raises(StartupError, match=message):
        Offline(folder)


def test_other_ascend_types_are_refused(copy):
    folder = copy("ascend")
    edit_json(folder / "quant_model_description.json", **{f"{DOWN}.weight": "W4A8_DYNAMIC"})
    with pytest.raises(StartupError, match=f"{DOWN} is of type W4A8_DYNAMIC"):
        Offline(folder)


def test_ascends_mixed_type_and_older_file_name_are_read(family, copy):
    folder = copy("ascend")
    path = folder / "quant_model_description.json"
    mixed = path.read_text().replace('"W8A8"', '"W8A8_MIX"')
    path.rename(folder / "quant_model_description_w8a8.json").write_text(mixed)
    assert Offline(folder).scores(IDS) == Offline(family("ascend")[0]).scores(IDS)


def test_of_ascends_two_norms_each_module_gets_the_one_it_was_fitted_to(family, copy):
    smoothed, kept = "model.layers.0.input_layernorm", "model.norm"  # the head is not quantised

    def add_twins(tensors):
        weight = tensors[f"{smoothed}.weight"]
        tensors[f"{smoothed}.module.weight"], tensors[f"{smoothed}.weight"] = weight, 3 * weight
        tensors[f"{smoothed}.module.bias"] = torch.zeros_like(weight)
        tensors[f"{kept}.module.weight"], tensors[f"{kept}.module.bias"] = 3 * weight, 2 * weight

    def leave_keys_as_floats(tensors):
        keys = "model.layers.0.self_attn.k_proj"
        for name in [name for name in tensors if name.startswith(keys)]:
            stored = tensors.pop(name)
            tensors |= {name: stored.float()} if name == f"{keys}.weight" else {}

    folder = copy("ascend")
    edit_tensors(folder, add_twins)
    assert Offline(folder).scores(IDS) == Offline(family("ascend")[0]).scores(IDS)
    edit_tensors(folder, leave_keys_as_floats)
    with pytest.raises(StartupError, match=f"{smoothed} feeds both"):
        Offline(folder)


def test_the_flag_must_agree_with_the_checkpoint(family):
    Offline(family("awq-32")[0], quantization="awq_marlin")
    with pytest.raises(StartupError, match="already awq"):
        Offline(family("awq-32")[0], quantization="int8")
    with pytest.raises(StartupError, match="not quantised"):
        Offline(family("llama")[0], quantization="ascend")
