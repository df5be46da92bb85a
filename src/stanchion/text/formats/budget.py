"""Ends a model's reasoning once it has taken enough tokens."""

from collections.abc import Sequence
from functools import lru_cache

from stanchion.text.detokenizer import Utf8Decoder
from stanchion.text.formats.regions import Region
from stanchion.text.tokenizer import Tokenizer
from stanchion.text.trail import Trail
from stanchion.types.request import ANY_TOKEN

OVERRUN_TOKENS = 16  # that reasoning may take past its budget, to finish a character
OPENING_TOKENS = 64  # within which reasoning begins, if it does at all

_encode = lru_cache(4)(Tokenizer.encode_fragment)  # once, and not for each choice


class ThinkingBudget:
    """A constraint for one choice, which writes the closer for the model."""

    def __init__(self, tokenizer: Tokenizer, region: Region, is_open: bool, budget: int) -> None:
        self._tokenizer, self._budget = tokenizer, budget
        self._opener = None if is_open else region.opener
        self._closer = region.closer.write().encode()
        self._closing = _encode(tokenizer, region.closer.write())
        self._trail = Trail()
        self._closed_at: int | None = None  # the count of tokens that first held the closer

    def allowed(self, generated: Sequence[int]) -> int:
        self._follow(generated)
        tokens = self._trail.tokens
        if len(tokens) < self._budget or self._closed_at is not None or not self._has_opened():
            return ANY_TOKEN
        decoder = Utf8Decoder(errors="replace")
        decoder.decode(self._tokenizer.spell(tokens[-4:]))
        if decoder.getstate()[0] and len(tokens) < self._budget + OVERRUN_TOKENS:
            return ANY_TOKEN
        begun = range(len(self._closing) - 1, 0, -1)
        written = next((n for n in begun if tokens[-n:].tolist() == self._closing[:n]), 0)
        return 1 << self._closing[written]

    def _follow(self, generated: Sequence[int]) -> None:
        kept, tokens = self._trail.follow(generated), self._trail.tokens
        if self._closed_at is None or self._closed_at > kept:
            ends, width = range(kept + 1, len(tokens) + 1), len(self._closer)
            spelled = (
                (end, self._tokenizer.spell(tokens[max(0, end - width) : end])) for end in ends
            )
            self._closed_at = next((end for end, text in spelled if self._closer in text), None)

    def _has_opened(self) -> bool:
        if self._opener is None:
            return True
        start = self._tokenizer.spell(self._trail.tokens[:OPENING_TOKENS])
        text, whole = start.decode(errors="replace").lstrip(), self._opener.spellings
        # An opener may end in a newline, which its pattern can do without but a grammar cannot.
        is_partial = any(full != text and full.startswith(text) for full in whole)
        return not is_partial and self._opener.regex.match(text) is not None
