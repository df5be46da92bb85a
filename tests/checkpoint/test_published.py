"""However a checkpoint was wrapped, stacked or saved, a model finds the same weights in it."""

import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from stanchion import LLM
from stanchion.checkpoint.config import read_config
from stanchion.checkpoint.identity import identify, open_model
from stanchion.ops import Linear, Part
from stanchion.types.errors import StartupError
from tests.checkpoint.reading import floats_of, read_all
from tests.support.tiny import edit_json, edit_tensors, save_tokenizer

SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIGLIP = SMALL_TOWER | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
GEMMA4_TOWER = SMALL_TOWER | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
WRAPPERS = {
    "qwen3.5-moe": ("qwen3_5_moe", QWEN_TOWER | {"out_hidden_size": 72}, ["visual"]),
    "gemma3": ("gemma3", SIGLIP, ["multi_modal_projector", "vision_tower"]),
    "gemma4-moe": ("gemma4", GEMMA4_TOWER, ["embed_vision", "vision_tower"]),
    "ministral3": ("mistral3", SIGLIP | {"head_dim": 8}, ["multi_modal_projector", "vision_tower"]),
}


@pytest.fixture
def copy(family, tmp_path):
    return lambda name: shutil.copytree(family(name)[0], tmp_path / name)


def wrap(text_folder, folder, name, **saving):
    """transformers puts the text model in its wrapper, and saves that."""
    kind, tower, _ = WRAPPERS[name]
    text = transformers.AutoModelForCausalLM.from_pretrained(text_folder)
    is_tied = text.config.tie_word_embeddings
    config = transformers.AutoConfig.for_model(
        kind, text_config=text.config.to_dict(), vision_config=tower, tie_word_embeddings=is_tied
    )
    wrapper = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    wrapper.model.language_model.load_state_dict(text.model.state_dict())
    wrapper.lm_head.load_state_dict(text.lm_head.state_dict())
    wrapper.save_pretrained(folder, **saving)
    save_tokenizer(folder)
    return folder


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_gives_its_text_model(family, tmp_path, name, as_published):
    text = family(name)[0]
    wrapped = wrap(text, tmp_path, name, save_original_format=as_published)
    np.testing.assert_equal(read_all(wrapped), read_all(text))
    assert list(identify(wrapped).towers) == WRAPPERS[name][2]


def test_skipped_towers_are_named_unless_only_the_language_model_is_wanted(
    family, tmp_path, caplog
):
    folder = wrap(family("ministral3")[0], tmp_path, "ministral3")
    caplog.set_level(logging.INFO, "stanchion")
    for is_wanted in (True, False):
        with LLM(str(folder), language_model_only=is_wanted, threads=1, max_model_len=64):
            assert ("vision_tower" in caplog.text) != is_wanted


def test_a_wrappers_own_keys_reach_the_text_model(tmp_path):
    path, quantised = tmp_path / "config.json", {"quant_method": "fp8"}
    path.write_text("{}")
    text = {"model_type": "inner", "eos_token_id": 1, "quantization_config": quantised}
    edit_json(path, text_config=text, model_type="outer", eos_token_id=[1, 9], hidden_size=5)
    values = read_config(tmp_path, 77)
    assert (values["model_type"], values["eos_token_id"]) == ("inner", [1, 9])
    assert (values["quantization_config"], values["max_model_len"]) == (quantised, 77)
    assert not {"hidden_size", "tie_word_embeddings"} & values.keys()


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v3", "lfm2-moe"])
def test_stacked_experts_are_the_separate_ones(family, tmp_path, name):
    separate = family(name)[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(separate)
    model.save_pretrained(tmp_path, save_original_format=False)
    for folder, is_stacked in ((separate, False), (tmp_path, True)):
        names = load_file(folder / "model.safetensors")
        assert any(name.endswith("experts.gate_up_proj") for name in names) == is_stacked
    np.testing.assert_equal(read_all(tmp_path), read_all(separate))


def test_a_stack_of_too_few_experts_is_refused(copy):
    folder, stack = copy("gpt-oss"), "model.layers.0.mlp.experts.down_proj"
    edit_tensors(folder, lambda t: t.update({stack: t[stack][:2].clone()}))
    with pytest.raises(StartupError, match=r"lacks the tensor .*experts\.2\.down_proj"):
        identify(folder)


def test_parts_may_step_and_be_transposed(family):
    folder, name = family("gpt-oss")[0], "model.layers.1.mlp.experts"
    stored = load_file(folder / "model.safetensors")[f"{name}.gate_up_proj"][2].float().T
    (outputs, inputs), (_, source) = stored.shape, open_model(identify(folder), None)
    part = Part(f"{name}.2.gate_up_proj", outputs, range(0), transposed=True)
    runs = range(5, 30, 2), range(3, 4), range(0, outputs, 7)
    linear = Linear(tuple(replace(part, rows=rows) for rows in runs), inputs)
    wanted = stored[[row for rows in runs for row in rows]]
    np.testing.assert_equal(floats_of(source, linear), wanted.numpy())


def renamed(change):
    return lambda tensors: tensors.update({change(n): tensors.pop(n) for n in list(tensors)})


@pytest.mark.parametrize(
    "name, change",
    [
        ("llama", lambda name: f"_orig_mod.{name}"),
        ("llama", lambda name: f"module._orig_mod.{name}"),
        ("llama", lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")),
        ("llama", lambda name: name.replace("model.", "model._fsdp_wrapped_module.")),
        ("llama-tied-float16", lambda name: name.removeprefix("model.")),
        ("llama-tied-float16", lambda name: name.replace("model.embed_tokens", "lm_head")),
        ("gpt2", lambda name: name.removeprefix("transformer.")),
        ("gpt2", lambda name: name.replace("transformer.wte", "lm_head")),
    ],
)
def test_the_names_that_trainers_leave_are_read(family, copy, name, change):
    folder = copy(name)
    edit_tensors(folder, renamed(change))
    np.testing.assert_equal(read_all(folder), read_all(family(name)[0]))


def test_one_tensor_under_two_names_is_refused(copy):
    folder, norm = copy("llama"), "model.norm.weight"
    edit_tensors(folder, lambda t: t.update({f"_orig_mod.{norm}": t[norm] + 1}))
    with pytest.raises(StartupError, match=f"{norm} twice"):
        identify(folder)


def test_files_that_lie_beside_the_weights_are_left_alone(family, copy):
    folder = copy("llama")
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    for name in ("consolidated", "adapter_model", "._weights"):
        (folder / f"{name}.safetensors").write_bytes(b"x")
    np.testing.assert_equal(read_all(folder), read_all(family("llama")[0]))
