"""What the flags and a model's files decide, and what they cannot ask for."""

import json
import shutil

import pytest
import transformers

from stanchion.checkpoint.identity import identify
from stanchion.engine.plan import LaunchPlan
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError
from tests.support.tiny import edit_json, edit_tensors


def plan(folder, **flags):
    made = LaunchPlan(EngineConfig(model=str(folder), **flags))
    identify(folder, made.values)
    return made


@pytest.fixture
def folder(embedder, tmp_path):
    return shutil.copytree(embedder, tmp_path / "model")


def test_flags_overrule_the_files(embedder, tiny):
    assert plan(embedder).model.summary == "embed with a width of 40: mean, dense, normalise"
    config = {"pooling_type": "CLS", "normalize": False, "dimensions": 8}
    summary = plan(embedder, pooler_config=config).model.summary
    assert summary == "embed with a width of 8: first, dense"
    assert (plan(embedder).length, plan(embedder, max_model_len=300).length) == (200, 300)
    assert not plan(tiny).model.emits
    for flags in {"runner": "pooling"}, {"convert": "embed"}, {"task": "embed"}:
        assert plan(tiny, **flags).model.summary == "embed with a width of 72: last, normalise"


def test_older_folders_are_read(folder):
    wanted = plan(folder).text.tokenizer.encode("The Ferry.")
    switches = {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}
    edit_json(folder / "1_Pooling/config.json", pooling_mode=None, **switches)
    settings = json.dumps({"max_seq_length": 99, "do_lower_case": True})
    (folder / "sentence_bert_config.json").write_text(settings, "utf-8-sig")
    pieces = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "vocab.txt").write_text("\n".join(pieces))
    (folder / "tokenizer.json").unlink()
    name = "embeddings.LayerNorm"
    edit_tensors(folder, lambda t: t.update({f"{name}.gamma": t.pop(f"{name}.weight")}))
    older = plan(folder)
    assert (older.length, older.model.pooler.modes) == (99, ("first",))
    assert older.model.pooler.lower_case and older.text.tokenizer.encode("The Ferry.") == wanted


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"runner": "generate"}, "is an encoder"),
        ({"runner": "draft"}, "runner must be one of"),
        ({"task": "embed", "runner": "pooling"}, "or the older --task"),
        ({"max_model_len": 401}, "only 400 positions"),
        ({"pooler_config": {"pooling_type": "ALL"}}, "pooling_type must be one of"),
        ({"pooler_config": {"step_tag_id": 1}}, "unsupported key step_tag_id"),
        ({"pooler_config": {"dimensions": 41}}, "dimensions must be at most 40"),
    ],
)
def test_flags_that_cannot_work_are_refused(embedder, flags, message):
    with pytest.raises(StartupError, match=message):
        plan(embedder, **flags)


@pytest.mark.parametrize(
    ("file", "setting", "warning"),
    [
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "as a user's message"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {}}}, "processing_kwargs"),
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "set dimensions"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "adds a prompt"),
    ],
)
def test_what_only_the_library_would_do_is_named(folder, caplog, file, setting, warning):
    plan(folder)
    assert "sentence-transformers" not in caplog.text
    edit_json(folder / file, **setting)
    plan(folder)
    assert warning in caplog.text


@pytest.mark.parametrize("key", ["modality_config", "processing_kwargs"])
def test_a_malformed_setting_that_is_never_applied_stops_nothing(folder, caplog, key):
    before = plan(folder).model.summary
    edit_json(folder / "sentence_bert_config.json", **{key: ["text", "message"]})
    assert plan(folder).model.summary == before
    assert "sentence-transformers" not in caplog.text


@pytest.mark.parametrize("rule", ["do_lower_case", "strip_accents", "tokenize_chinese_chars"])
def test_the_tokenizers_config_overrules_its_file_as_in_transformers(folder, rule):
    text, found = "The café, 港口a", []
    for value in False, True:
        edit_json(
            folder / "tokenizer_config.json", tokenizer_class="BertTokenizer", **{rule: value}
        )
        found.append(Tokenizer(folder).encode(text))
        assert found[-1] == transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert found[0] != found[1]


def test_a_language_model_needs_more_to_pool(tiny):
    with pytest.raises(StartupError, match="add --runner pooling"):
        plan(tiny, pooler_config={"pooling_type": "MEAN"})
    with pytest.raises(StartupError, match=r"lacks the tensor score\.weight"):
        plan(tiny, convert="classify")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "max pooling is not supported"),
        ("2_Dense/config.json", {"out_features": 41}, "2_Dense/linear.weight has shape"),
        ("2_Dense/config.json", {}, "2_Dense/config.json lacks out_features"),
        ("2_Dense/model.safetensors", None, "has no model.safetensors"),
        ("modules.json", [{"type": "a.Router", "path": ""}], "lists Router"),
        ("modules.json", [{"type": "a.Pooling", "path": "../x"}], "outside its folder"),
        ("modules.json", [1], "each with a type and a path"),
    ],
)
def test_files_that_cannot_be_followed_are_refused(folder, file, content, message):
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_text(json.dumps(content))
    with pytest.raises(StartupError, match=message):
        plan(folder)
