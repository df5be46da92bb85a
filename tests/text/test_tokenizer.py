import shutil

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from stanchion.text.detokenizer import Detokenizer, TextRules
from stanchion.text.tokenizer import Tokenizer
from tests.support.tiny import STORY, edit_json, save_tokenizer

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
    detokenizer = Detokenizer(
        TextRules(tokenizer, stops, tokenizer.special_ids, keep_stop), tokenizer
    )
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


def test_a_new_turn_does_not_start_with_the_word_marker(sentencepiece_folder, tokenizer):
    marked = Tokenizer(sentencepiece_folder)
    assert marked.drops_first_space and not tokenizer.drops_first_space
    detokenizer = Detokenizer(TextRules(marked, (), marked.special_ids, False, True), marked)
    assert "".join(detokenizer.push(t)[0] for t in marked.encode("the  ferry")) == "the  ferry"


@pytest.mark.parametrize(
    "text, stop, wanted",
    [
        ("a<|im_start|>b", "<|im_start|>", ("a", "<|im_start|>")),
        ("a\n<|im_start|>user b", "\n<|im_start|>user", ("a", "\n<|im_start|>user")),
        ("a<|im_start|>b<|im_start|>", "<|im_start|>user", ("ab", None)),
        ("a<|endoftext|>b", "ab", ("", "ab")),
    ],
)
def test_a_stop_string_may_hold_a_special_token(tokenizer, text, stop, wanted):
    pieces, found = detokenize(tokenizer, tokenizer.encode(text), [stop])
    assert ("".join(pieces), found) == wanted


def test_an_added_token_keeps_its_accents(tmp_path):
    save_tokenizer(tmp_path)
    edit_json(
        tmp_path / "tokenizer_config.json", added_tokens_decoder={"330": {"content": "Zürich"}}
    )
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("Zürich") == [330]
    assert tokenizer.token_text(330) == tokenizer.decode([330]) == "Zürich"


def test_offsets_point_into_the_text(sentencepiece_folder, tokenizer):
    assert Tokenizer(sentencepiece_folder).offsets("the ferry") == [0, 0, 3]
    assert tokenizer.offsets("猫 the") == [0, 0, 0, 1]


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
    detokenizer, shown = Detokenizer(TextRules(tokenizer, stops), tokenizer), ""
    for end, char in enumerate(text, 1):
        shown += detokenizer.push(tokenizer.token_id(char), may_stop=False)[0]
        growing = (n for n in range(end) for s in stops if s[:-1].startswith(text[n:end]))
        assert shown == text[: next(growing, end)]
