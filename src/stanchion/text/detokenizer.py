"""Turns tokens into text one at a time, and finds stop strings."""

import bisect
import codecs
from collections.abc import Sequence

from stanchion.text.tokenizer import Tokenizer

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def partial_match(text: str, marker: str) -> int:
    """Where the longest end of `text` that could grow into `marker` starts; else len(text)."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


class Detokenizer:
    """Holds back half a character, and text that may yet become a stop string.

    `stops` is sorted already, since this runs on the event loop for every choice.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], skipped: frozenset[int], keep_stop: bool
    ) -> None:
        self._tokenizer, self._stops, self._keep_stop = tokenizer, stops, keep_stop
        self._skipped = skipped
        self._decoder = Utf8Decoder(errors="replace")
        self._held = ""

    def push(self, token: int, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is now certain, and the stop string that ended it, if one did."""
        if token in self._skipped:
            return "", None
        text = self._held + self._decoder.decode(self._tokenizer.token_bytes(token))
        # Held text was searched before, so only a match that ends in the new text counts.
        matches = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if may_stop and (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start, stop = min(matches)
            self._held = ""
            self._decoder.reset()
            return text[: end if self._keep_stop else start], stop
        # What is passed over is never looked at again, so a character costs about one search.
        certain = next((at for at in range(len(text)) if self._may_grow(text[at:])), len(text))
        self._held = text[certain:]
        return text[:certain], None

    def _may_grow(self, start: str) -> bool:
        """Whether a longer stop string begins with `start`."""
        after = bisect.bisect_right(self._stops, start)
        return after < len(self._stops) and self._stops[after].startswith(start)

    def flush(self) -> str:
        text, self._held = self._held + self._decoder.decode(b"", final=True), ""
        return text
