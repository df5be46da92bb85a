"""A folder that was copied, cloned or edited badly works, or gets its fault named."""

import shutil

import pytest

from stanchion.checkpoint.identity import identify
from stanchion.engine.plan import LaunchPlan
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError
from tests.support.pooling import make_embedder
from tests.support.tiny import CHAT_TEMPLATE, STORY, edit_json

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture
def folder(tiny, tmp_path):
    """Its template is in tokenizer_config.json alone."""
    copy = shutil.copytree(tiny, tmp_path / "model")
    (copy / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(copy / "tokenizer_config.json", chat_template=CHAT_TEMPLATE)
    return copy


def load(folder):
    plan = LaunchPlan(EngineConfig(model=str(folder)))
    identify(folder, plan.values)
    return plan.text


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("model.safetensors", POINTER, "git lfs pull"),
        ("tokenizer.json", POINTER, "git lfs pull"),
        ("config.json", POINTER, "git lfs pull"),
        ("chat_template.jinja", "{{ 1 }}".encode("utf-16"), "not UTF-8"),
        ("chat_template.jinja", "é{{ 1 }}".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(folder, name, content, cause):
    (folder / name).write_bytes(content)
    with pytest.raises(StartupError, match=f"{name}.*{cause}"):
        load(folder)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"eos_token": 2}, "eos_token .* one token's text, got 2"),
        ({"eos_token": ["a", "b"]}, "eos_token .* one token's text"),
        ({"extra_special_tokens": [2]}, "extra special token .* got 2"),
        ({"added_tokens_decoder": {"0": "a"}}, "added tokens .* are malformed"),
        ({"chat_template": ["{{ 1 }}"]}, "chat_template .* a name and a template"),
        ({"chat_template": [{"name": "default"}]}, "chat_template .* a name and a template"),
    ],
)
def test_a_tokenizer_setting_of_the_wrong_shape_is_named(folder, changes, message):
    edit_json(folder / "tokenizer_config.json", **changes)
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_a_byte_order_mark_and_the_litter_of_macos_change_nothing(folder):
    clean = load(folder)
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text(), "utf-8-sig")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/._tool_use.jinja").write_bytes(b"\0\5\x16\7\xb0\xff")
    copied = load(folder)
    assert copied.tokenizer.encode(STORY) == clean.tokenizer.encode(STORY)
    assert copied.template.sources == clean.template.sources


@pytest.mark.parametrize("content", [b"", POINTER])
def test_a_template_file_without_a_template_gives_way(folder, caplog, content):
    (folder / "chat_template.jinja").write_bytes(content)
    assert load(folder).template.sources == {"default": CHAT_TEMPLATE}
    assert "chat_template.jinja is empty, or is not Jinja" in caplog.text


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "modules.json"])
def test_a_broken_link_is_named(folder, caplog, name):
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("../blobs/abc")
    load(folder)
    assert f"{name} is a link to ../blobs/abc, which is missing" in caplog.text


def test_pooling_that_no_file_lists_gets_a_warning(tmp_path, caplog):
    folder = make_embedder(tmp_path, "bert", "mean")
    load(folder)
    assert "is ignored" not in caplog.text
    (folder / "modules.json").unlink()
    load(folder)
    assert "1_Pooling/config.json is ignored, since no modules.json" in caplog.text
