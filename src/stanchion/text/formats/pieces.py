"""The parts that a reply's text is sorted into."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple


class Piece(NamedTuple):
    """A `call` holds a tool's name, and the `arguments` after it are that call's."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


def merged(pieces: Iterable[Piece]) -> list[Piece]:
    """With neighbours of one kind joined, unless they are the names of two calls."""
    joined: list[Piece] = []
    for kind, run in groupby((piece for piece in pieces if piece.text), lambda piece: piece.kind):
        texts = [piece.text for piece in run]
        joined += (Piece(kind, text) for text in (texts if kind == "call" else ["".join(texts)]))
    return joined
