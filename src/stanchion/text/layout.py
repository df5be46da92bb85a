"""What a reply is made of: perhaps thinking, then content and tool calls."""

from dataclasses import dataclass

from stanchion.text import reasoning
from stanchion.text.pieces import Piece
from stanchion.text.reasoning import ThoughtReader
from stanchion.text.tools import FORMATS, CallReader, Calls

# Some tokenizers call these special. Readers and grammars take them for text all the same.
MARKS = (
    reasoning.OPEN,
    reasoning.CLOSE,
    *(mark for format_ in FORMATS.values() for mark in (format_.opener, format_.closer)),
)


@dataclass(frozen=True, slots=True)
class Layout:
    thinks: bool = False
    thinking_budget: int | None = None
    calls: Calls | None = None


PLAIN = Layout()


class ReplyReader:
    """Sorts one choice's text into pieces. Streams and whole replies both come from it."""

    def __init__(self, layout: Layout) -> None:
        self._thought = ThoughtReader() if layout.thinks else None
        self._calls = CallReader(layout.calls) if layout.calls else None

    @property
    def is_thinking(self) -> bool:
        return self._thought is not None and self._thought.is_thinking

    def feed(self, text: str) -> list[Piece]:
        thought, text = self._thought.feed(text) if self._thought else ("", text)
        pieces = [Piece("reasoning", thought)] if thought else []
        return pieces + (self._calls.feed(text) if self._calls else [Piece("content", text)])

    def flush(self) -> list[Piece]:
        pieces = [Piece("reasoning", self._thought.flush())] if self._thought else []
        return pieces + (self._calls.flush() if self._calls else [])
