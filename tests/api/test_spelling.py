"""Text that is decoded in slices, and the offsets of its tokens."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from stanchion.api.openai.spelling import SLICE_TOKENS, decode_in_slices, decoded_offsets
from stanchion.text.tokenizer import Tokenizer

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES = [*BYTES, "<s>", "▁", "▁▁", "▁red", "▁sky"]


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    folder, decoders = tmp_path_factory.mktemp("pieces"), tokenizers.decoders
    vocab = {piece: id_ for id_, piece in enumerate(PIECES)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>"}))
    return Tokenizer(folder)


@pytest.mark.parametrize(
    "pieces, text, offsets",
    [
        (["▁red", "▁sky"], "red sky", [0, 3]),
        (["▁", "▁▁", "▁sky"], "   sky", [0, 0, 2]),
        (["<s>", "▁red"], "<s> red", [0, 3]),
        (["▁red", "<0xC3>", "<0xA9>", "▁sky"], "redé sky", [0, 3, 3, 4]),
        (["<0xC3>", "▁sky"], "\ufffd sky", [0, 1]),
        ([], "", []),
    ],
)
def test_sentencepiece_drops_only_the_opening_space(sentencepiece, pieces, text, offsets):
    tokens = list(map(PIECES.index, pieces))
    assert "".join(decode_in_slices(sentencepiece, tokens)) == text == sentencepiece.decode(tokens)
    assert list(decoded_offsets(sentencepiece, tokens)) == offsets


@given(st.lists(st.sampled_from("a\né猫🌊")).map("".join))
def test_a_bytes_offset_is_that_of_its_character(sentencepiece, text):
    wanted = [index for index, char in enumerate(text) for _ in char.encode()]
    assert list(decoded_offsets(sentencepiece, text.encode())) == wanted


def test_a_character_may_span_two_slices(sentencepiece):
    text = "猫" * SLICE_TOKENS
    slices = list(decode_in_slices(sentencepiece, list(text.encode())))
    assert "".join(slices) == text and max(map(len, slices)) < len(text) / 2
