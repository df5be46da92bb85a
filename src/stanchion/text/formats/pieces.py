"""The parts that a reply's text is sorted into."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple


class Piece(NamedTuple):
    """A `call` holds a tool's name, and the `arguments` after it are that call's."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


def merged(pieces: Iterable[Piece]) -> list[Piece]:
    """With neighbours of one kind joined. Arguments always stand between two calls."""
    runs = groupby((piece for piece in pieces if piece.text), key=lambda piece: piece.kind)
    return [Piece(kind, "".join(piece.text for piece in run)) for kind, run in runs]
