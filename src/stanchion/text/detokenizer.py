"""Turns tokens into text one at a time, and finds stop strings."""

import bisect
import codecs
import re
from collections.abc import Iterable

from stanchion.text.tokenizer import Tokenizer

Utf8Decoder = codecs.getincrementaldecoder("utf-8")

SURROGATES = range(0xD800, 0xE000)


class TextRules:
    """What the choices of a request share, worked out once and off the event loop.

    A stop string may name a skipped token. While stops are sought, a lone surrogate stands in for
    that token, since no text can hold one.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Iterable[str] = (),
        skipped: frozenset[int] = frozenset(),
        keeps_stop: bool = False,
        drops_first_space: bool = False,
    ) -> None:
        self.skipped = skipped
        self.keeps_stop, self.drops_first_space = keeps_stop, drops_first_space
        self.names = {stop: stop for stop in stops}  # by the form in which each is sought
        joined = "\0".join(self.names)
        named = (
            [t for t in sorted(skipped) if tokenizer.added_tokens[t] in joined] if joined else []
        )
        self.stand_ins = dict(zip(named, map(chr, SURROGATES), strict=False))
        if signs := {tokenizer.added_tokens[t]: sign for t, sign in self.stand_ins.items()}:
            tokens = re.compile("|".join(map(re.escape, sorted(signs, key=len, reverse=True))))
            self.names |= {tokens.sub(lambda found: signs[found[0]], s): s for s in self.names}
        self.stops = sorted(self.names)
        self.unseen = dict.fromkeys(map(ord, self.stand_ins.values()))


class Detokenizer:
    """Holds back half a character, and text that may yet become a stop string."""

    def __init__(self, rules: TextRules, tokenizer: Tokenizer) -> None:
        self._rules, self._stops, self._tokenizer = rules, rules.stops, tokenizer
        self._unfinished = b""  # the start of a character
        self._drops_space = rules.drops_first_space
        self._held = ""

    def push(self, token: int, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is now certain, and the stop string that ended it, if one did."""
        text = self._held + self._text_of(token)
        if not self._stops:
            return text, None
        # Held text was searched before, so only a match that ends in the new text counts.
        matches = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if may_stop and (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start, stop = min(matches)
            self._held, self._unfinished = "", b""
            kept = text[: end if self._rules.keeps_stop else start]
            return self._shown(kept), self._rules.names[stop]
        # What is passed over is never looked at again, so a character costs about one search.
        certain = next((at for at in range(len(text)) if self._may_grow(text[at:])), len(text))
        self._held = text[certain:]
        return self._shown(text[:certain]), None

    def _text_of(self, token: int) -> str:
        if token in self._rules.skipped:
            return self._rules.stand_ins.get(token, "")
        data = self._unfinished + self._tokenizer.token_bytes(token)
        text, used = codecs.utf_8_decode(data, "replace", False)  # Utf8Decoder, less its wrapper
        self._unfinished = data[used:]
        if self._drops_space and text:
            self._drops_space = False
            return text.removeprefix(" ")
        return text

    def _shown(self, text: str) -> str:
        return text.translate(self._rules.unseen) if self._rules.unseen else text

    def _may_grow(self, start: str) -> bool:
        """Whether a longer stop string begins with `start`."""
        after = bisect.bisect_right(self._stops, start)
        return after < len(self._stops) and self._stops[after].startswith(start)

    def flush(self) -> str:
        text = self._held + self._unfinished.decode(errors="replace")
        self._held, self._unfinished = "", b""
        return self._shown(text)
