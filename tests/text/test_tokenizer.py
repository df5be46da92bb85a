import shutil

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from stanchion.text.detokenizer import Detokenizer, partial_match
from stanchion.text.tokenizer import Tokenizer
from tests.support.tiny import STORY, edit_json

TEXTS = [
    STORY,
    "",
    " leading  12345 spaces\n\n1. e\u0301 é",
    "日本語 🙂\u2028\x04",
    "<s>the</s> ferry<|im_start|>user<|im_end|>\n<added> x",
]


def agrees_with_transformers(folder):
    ours, theirs = Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert ours.eos_token_id == theirs.eos_token_id
    for text in TEXTS:
        for special in (True, False):
            ids = ours.encode(text, special)
            assert ids == theirs.encode(text, add_special_tokens=special), text
            assert ours.decode(ids, special) == theirs.decode(ids, skip_special_tokens=special)


def test_the_real_tokenizer_agrees_with_transformers(real_folder):
    agrees_with_transformers(real_folder)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "mistral"])
@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast"])
def test_byte_level_classes_agree_with_transformers(tiny, tmp_path, kind, name):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "config.json", model_type=kind)
    names = dict.fromkeys(("bos_token", "unk_token", "pad_token"), "<|endoftext|>")
    edit_json(folder / "tokenizer_config.json", tokenizer_class=name, **names)
    agrees_with_transformers(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "PreTrainedTokenizerFast"},
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizer", "legacy": True},
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False, "add_bos_token": False},
        {"added_tokens_decoder": {"999": {"content": "<added>", "special": True}}},
        {"additional_special_tokens": ["<added>"]},
    ],
    ids=str,
)
def test_sentencepiece_settings_agree_with_transformers(sentencepiece_folder, settings):
    edit_json(sentencepiece_folder / "tokenizer_config.json", **settings)
    agrees_with_transformers(sentencepiece_folder)


def detokenize(tokenizer, ids, stops=(), keep_stop=False):
    detokenizer = Detokenizer(tokenizer, sorted(stops), tokenizer.special_ids, keep_stop)
    pieces = []
    for token in ids:
        text, stop = detokenizer.push(token)
        pieces.append(text)
        if stop:
            return pieces, stop
    return [*pieces, detokenizer.flush()], None


def test_sentencepiece_text_continues_its_prompt(sentencepiece_folder):
    tokenizer = Tokenizer(sentencepiece_folder)
    pieces, _ = detokenize(tokenizer, tokenizer.encode("the  ferry 🙂"))
    assert "".join(pieces) == " the  ferry 🙂"
    assert "🙂" in pieces


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


@given(st.lists(st.integers(0, 332)))
def test_any_tokens_stream_to_the_librarys_text(tokenizer, ids):
    assert "".join(detokenize(tokenizer, ids)[0]) == tokenizer.decode(ids, True)


WORDS = st.text("the é🙂", min_size=1, max_size=4)


@given(st.text("the é🙂", max_size=30), st.lists(WORDS, min_size=1, max_size=3), st.booleans())
def test_text_ends_at_the_first_stop_however_it_is_split(tokenizer, text, stops, keep_stop):
    wanted, found = text, None
    for end in range(len(text), 0, -1):
        for stop in sorted(stops, key=len):
            if text[:end].endswith(stop):
                wanted, found = text[: end if keep_stop else end - len(stop)], stop
    pieces, stop = detokenize(tokenizer, tokenizer.encode(text), stops, keep_stop)
    assert ("".join(pieces), stop) == (wanted, found)


def test_only_text_that_could_become_a_stop_is_held_back(tokenizer):
    ids = [token for char in "xyxz" for token in tokenizer.encode(char)]
    assert detokenize(tokenizer, ids, ["xzzzz"])[0] == ["", "xy", "", "", "xz"]


@given(st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=5), max_size=4))
def test_only_what_may_grow_into_a_stop_string_is_held(tokenizer, text, stops):
    detokenizer, shown = Detokenizer(tokenizer, sorted(stops), frozenset(), False), ""
    for end, char in enumerate(text, 1):
        shown += detokenizer.push(tokenizer.token_id(char), may_stop=False)[0]
        assert shown == text[: min((partial_match(text[:end], s) for s in stops), default=end)]
