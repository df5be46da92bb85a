import json
import shutil

import pytest

from stanchion.checkpoint.identity import identify
from stanchion.engine.plan import LaunchPlan
from stanchion.engine.plan_memory import forecast
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError
from stanchion.types.speculation import DraftChoice, Speculation
from tests.support.server import serve
from tests.support.tiny import edit_json, edit_tensors, make_checkpoint


def plan_of(target, config, **settings):
    config = {"num_speculative_tokens": 3} | config
    return LaunchPlan(EngineConfig(model=str(target), speculative_config=config, **settings))


def start(target, config):
    plan = plan_of(target, config)
    return plan.text, plan.draft.identify(identify(target))


def test_vllms_names_for_mtp_need_no_model_and_no_count():
    wanted = Speculation(1, draft=DraftChoice("mtp"))
    assert Speculation.from_config({"method": "qwen3_next_mtp", "enforce_eager": True}) == wanted


def test_naming_the_target_as_the_model_means_its_mtp_head_if_it_has_one(head, tiny):
    target = head("deepseek-v3")[1]
    for folder, more, method in (
        (target, {}, "mtp"),
        (target, {"quantization": "int4"}, "draft_model"),
        (tiny, {}, "draft_model"),
    ):
        assert plan_of(folder, {"model": str(folder)} | more).draft.choice.method == method


def test_a_split_draft_whose_learned_positions_end_before_the_context_is_refused(tiny, tmp_path):
    config = {"model": str(make_checkpoint(tmp_path, "gpt2", max_position_embeddings=32))}
    plan_of(tiny, config)
    config["draft_tensor_parallel_size"] = 2
    plan_of(tiny, config, tensor_parallel_size=2, max_model_len=32)
    with pytest.raises(StartupError, match=f"draft {tmp_path} .* 32"):
        plan_of(tiny, config, tensor_parallel_size=2)


def test_a_quantization_alone_makes_the_target_draft_for_itself():
    config = {"quantization": "int4", "num_speculative_tokens": 3}
    assert Speculation.from_config(config).draft == DraftChoice("draft_model", quantization="int4")


def test_a_draft_too_heavy_ever_to_guess_is_named_at_the_start(tiny, tmp_path):
    flags = "-sc.model", make_checkpoint(tmp_path), "-sc.num_speculative_tokens", 3
    with serve(tiny, "--threads", 1, *flags) as server:
        assert "will never guess: its pass costs about 100% of the target's" in server.log()


@pytest.mark.parametrize(
    "config, cause",
    [
        ({"method": "draft_model"}, "needs a model, or a quantization"),
        ({"method": "eagle3"}, "eagle3 needs a model"),
        ({"method": "dflash", "model": "x"}, "ngram, draft_model, mtp or eagle3"),
        ({"method": "ngram", "model": "x"}, "ngram cannot use the model x"),
        (
            {"method": "ngram", "num_speculative_tokens": None, "tokens": 3},
            "unsupported key tokens",
        ),
        ({"model": 3}, "model must be a string"),
        ({"method": "mtp", "prompt_lookup_max": 2}, "unsupported key prompt_lookup_max"),
        ({"method": "mtp"}, "only DeepSeek-V3, GLM and Qwen3.5"),
        ({"method": "draft_model", "quantization": "int3"}, "draft .* only int8 and int4"),
        ({"model": "/no/such/folder"}, "the draft /no/such/folder cannot be used"),
        ({"method": "mtp", "draft_tensor_parallel_size": 2}, "must be 1, or the target's"),
    ],
)
def test_a_bad_config_is_named(tiny, config, cause):
    with pytest.raises(StartupError, match=cause):
        start(tiny, config)


def test_a_checkpoint_without_its_mtp_head_is_named(family):
    with pytest.raises(StartupError, match=r"method mtp cannot be used: .* lacks the tensor mtp"):
        start(family("qwen3.5")[0], {"method": "mtp"})
    with pytest.raises(StartupError, match="cannot be used as an MTP head"):
        start(family("qwen3.5")[0], {"method": "mtp", "model": str(family("qwen3.5")[0])})


def test_a_draft_with_another_vocabulary_is_refused_by_name(tiny, tmp_path):
    draft = shutil.copytree(tiny, tmp_path / "other")
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(StartupError, match=f"draft {draft} .* is 'b', and not 'a'"):
        start(tiny, {"model": str(draft)})


def test_a_draft_of_another_size_needs_a_tokenizer_to_show_that_it_is_padding(tiny, tmp_path):
    draft = make_checkpoint(tmp_path, vocab_size=400)
    start(tiny, {"model": str(draft)})
    (draft / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match=f"draft {draft} .* 400 tokens, and the target's 333"):
        start(tiny, {"model": str(draft)})


def test_an_mtp_head_with_another_vocabulary_is_refused(head, tmp_path):
    target = head("qwen3.5")[1]
    other = shutil.copytree(target, tmp_path / "other")
    edit_json(other / "config.json", vocab_size=400)
    with pytest.raises(StartupError, match="400 tokens, and the target's 333"):
        start(target, {"method": "mtp", "model": str(other)})


def test_the_target_is_known_as_its_own_draft_by_any_path(tiny, tmp_path):
    (tmp_path / "link").symlink_to(tiny)
    copy = shutil.copytree(tiny, tmp_path / "copy")
    names = {f"{tiny}/": "int8", str(tmp_path / "link"): "int8", str(copy): None}
    for name, inherited in names.items():
        plan = plan_of(tiny, {"model": name}, quantization="int8")
        assert plan.draft.choice.quantization == inherited


@pytest.mark.parametrize(
    "settings, damage, cause",
    [
        ({"vocab_size": 400}, dict, "400 tokens, and the target's 333"),
        ({"target_hidden_size": 80}, dict, "reads states of 80, and the target's are 72"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 7]}}, dict, "has 7 layers"),
        ({}, lambda tensors: tensors.pop("d2t"), "lacks the tensor d2t"),
        ({}, lambda tensors: tensors["d2t"].add_(300), "outside the vocabulary"),
    ],
)
def test_an_eagle_head_that_does_not_fit_is_named(head, tmp_path, settings, damage, cause):
    reference, target, _ = head("eagle3")
    draft = shutil.copytree(reference.folder, tmp_path / "head")
    edit_json(draft / "config.json", **settings)
    edit_tensors(draft, damage)
    with pytest.raises(StartupError, match=cause):
        start(target, {"model": str(draft)})


@pytest.mark.parametrize("name", ["deepseek-v3", "eagle3"])
def test_the_plan_foretells_the_drafts_weights_and_cache(head, drafting, name):
    _, folder, config = head(name)
    loaded, plan = drafting(folder, config).device, plan_of(folder, config)
    without = forecast(LaunchPlan(EngineConfig(model=str(folder))), None).device
    planned = forecast(plan, identify(folder)).device
    assert planned.cache_groups == loaded.cache_groups != without.cache_groups
    assert planned.draft_bytes == pytest.approx(loaded.draft_bytes, rel=0.3)  # tiles are padded
    assert planned.shared_bytes == pytest.approx(loaded.shared_bytes, rel=0.3)
    assert planned.weight_bytes == without.weight_bytes + planned.draft_bytes - planned.shared_bytes
