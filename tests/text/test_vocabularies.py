import base64
import json
import shutil

import pytest
import tiktoken
import tokenizers
import transformers
from transformers.integrations.mistral import convert_tekken_tokenizer

from stanchion.text.tokenizer import Tokenizer
from stanchion.text.vocabularies import KIMI_WORDS
from stanchion.types.errors import StartupError
from tests.support.tiny import STORY

TEXTS = [STORY, "", "It's  12345 CamelCaseWORDS\n\n 日本語です 🙂 e\u0301\t", "the <s>ferry[EOS] x"]


@pytest.fixture(scope="module")
def ranks(real_folder):
    """The first few thousand tokens of a real vocabulary, after every byte."""
    real = Tokenizer(real_folder)
    words = [real.token_bytes(t) for t in range(4000) if t not in real.special_ids]
    return list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *words]))


def test_kimis_vocabulary_agrees_with_tiktoken(ranks, tmp_path):
    lines = (b"%b %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(ranks))
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    eos = len(ranks) + 5
    added = {str(eos): {"content": "[EOS]", "special": True}}
    config = {"added_tokens_decoder": added, "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours = Tokenizer(tmp_path)
    theirs = tiktoken.Encoding(
        "test",
        pat_str=KIMI_WORDS,
        mergeable_ranks={token: rank for rank, token in enumerate(ranks)},
        special_tokens={"[EOS]": eos},
    )
    assert (ours.eos_token_id, ours.size) == (eos, len(ranks) + 256)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text, allowed_special="all")
        assert ours.decode(ours.encode(text)) == text


def test_mistrals_vocabulary_agrees_with_transformers(ranks, tmp_path):
    names = ["<unk>", "<s>", "</s>", "<pad>"]
    stored = {
        "config": {
            "pattern": KIMI_WORDS,
            "default_vocab_size": 3000,
            "default_num_special_tokens": 10,
        },
        "vocab": [
            {"rank": r, "token_bytes": base64.b64encode(t).decode()} for r, t in enumerate(ranks)
        ],
        "special_tokens": [{"rank": rank, "token_str": name} for rank, name in enumerate(names)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(stored))
    ours = Tokenizer(tmp_path)
    theirs = convert_tekken_tokenizer(str(tmp_path / "tekken.json"), chat_template="{{ 1 }}")
    for text in TEXTS:
        assert ours.encode(text) == [1, *theirs.encode(text, add_special_tokens=False)]


def test_vocab_and_merges_agree_with_transformers(tiny, tmp_path):
    tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json")).model.save(str(tmp_path))
    ours, theirs = Tokenizer(tmp_path), transformers.GPT2Tokenizer.from_pretrained(tmp_path)
    for text in [*TEXTS, "a<|endoftext|>b"]:
        assert ours.encode(text) == theirs.encode(text)


@pytest.fixture
def merges(real_folder, tmp_path):
    tokenizers.Tokenizer.from_file(str(real_folder / "tokenizer.json")).model.save(str(tmp_path))
    shutil.copy(real_folder / "tokenizer_config.json", tmp_path)
    return tmp_path / "merges.txt"


@pytest.mark.parametrize("kept", [0, 999, -1])
def test_merges_that_lack_lines_get_a_warning(merges, kept, caplog):
    assert Tokenizer(merges.parent).size == 49_152 and not caplog.text
    merges.write_bytes(b"".join(merges.read_bytes().splitlines(keepends=True)[:kept]))
    Tokenizer(merges.parent)
    assert "merges.txt may be cut short" in caplog.text


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: text.index(" ", 999)], "out of vocabulary"),
        (lambda text: text[: text.index(" ", 999) + 1], "out of vocabulary"),
        (lambda text: "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda text: None, "No such file"),
    ],
)
def test_damaged_merges_are_named(merges, damage, cause):
    text = damage(merges.read_text("utf-8"))
    merges.unlink() if text is None else merges.write_text(text, "utf-8")
    with pytest.raises(StartupError, match=rf"^cannot read \S*merges\.txt: .*{cause}"):
        Tokenizer(merges.parent)


def test_special_tokens_need_no_merges(tmp_path, caplog):
    pieces = ["<", "s", ">", "<s", "<s>", "madeupword0000", "  ", ""]
    (tmp_path / "vocab.json").write_text(json.dumps({p: i for i, p in enumerate(pieces)}))
    (tmp_path / "merges.txt").write_bytes(b"#version: 0.2\r\n< s\r\n")
    assert Tokenizer(tmp_path).size == len(pieces) and not caplog.text


def test_ranks_that_are_cut_short_are_named(ranks, tmp_path):
    lines = (b"%b %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(ranks[:999]))
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    config = {"added_tokens_decoder": {str(len(ranks)): {"content": "[EOS]"}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r"tiktoken\.model: it is cut short"):
        Tokenizer(tmp_path)


def test_a_missing_or_broken_vocabulary_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"has no tokenizer\.json"):
        Tokenizer(tmp_path)
    (tmp_path / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(StartupError, match=r"cannot read .*tiktoken\.model"):
        Tokenizer(tmp_path)
