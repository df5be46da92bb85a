"""The text of many tokens, a slice at a time, and where each token starts in it."""

from array import array
from collections.abc import Container, Iterable, Iterator, Sequence

from stanchion.text.detokenizer import Utf8Decoder
from stanchion.text.tokenizer import Tokenizer

SLICE_TOKENS = 1024


def decode_in_slices(tokenizer: Tokenizer, tokens: Sequence[int]) -> Iterator[str]:
    decoder, dropped = Utf8Decoder(errors="replace"), _dropped_spaces(tokenizer, tokens)
    for start in range(0, len(tokens), SLICE_TOKENS):
        text = decoder.decode(tokenizer.spell(tokens[start : start + SLICE_TOKENS]))
        yield text if start else text[dropped:]
    yield decoder.decode(b"", final=True)


def decoded_offsets(tokenizer: Tokenizer, tokens: Sequence[int]) -> Iterator[int]:
    """Into the text that `decode_in_slices` gives."""
    cursor = TextCursor(tokenizer, -_dropped_spaces(tokenizer, tokens))
    return (max(0, offset) for offset in cursor.advance(tokens))


def _dropped_spaces(tokenizer: Tokenizer, tokens: Sequence[int]) -> int:
    """SentencePiece's decoders drop the space that opens a text."""
    if not tokens or not tokenizer.token_bytes(tokens[0]).startswith(b" "):
        return 0
    return len(tokenizer.token_text(tokens[0])) - len(tokenizer.decode(tokens[:1]))


class TextCursor:
    """Counts the characters of a text as its tokens come."""

    def __init__(self, tokenizer: Tokenizer, start: int, skipped: Container[int] = ()) -> None:
        self._tokenizer, self._position, self._skipped = tokenizer, start, skipped
        self._decoder = Utf8Decoder(errors="replace")

    def advance(self, tokens: Iterable[int]) -> "array[int]":
        """For each token, the index of the character that holds its first byte."""
        offsets = array("i")
        for token in tokens:
            spelled = b"" if token in self._skipped else self._tokenizer.token_bytes(token)
            # The first byte may show that the bytes before it were a broken character.
            self._position += len(self._decoder.decode(spelled[:1]))
            is_whole = bool(spelled) and not self._decoder.getstate()[0]
            offsets.append(self._position - is_whole)
            self._position += len(self._decoder.decode(spelled[1:]))
        return offsets
