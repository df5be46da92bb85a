"""Writes JSON a piece at a time, so that a long reply is never whole in memory.

An iterator stands for an array, and is drawn on only as the array is written.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec

Json = dict[str, Any]

SLICE = 4096  # of an array.array's numbers, written at once

# JSON allows these raw, but some clients split lines at them.
LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\u2028\u2029\u0085"]


class LazyText:
    """Stands for one string."""

    def __init__(self, parts: Iterable[str]) -> None:
        self.parts = parts


class _HoldsLazyValue(Exception):
    pass


def _as_list(value: object) -> list[object]:
    if isinstance(value, array) and len(value) <= SLICE:
        return value.tolist()
    raise _HoldsLazyValue


_encode_eager = msgspec.json.Encoder(enc_hook=_as_list).encode


def encode(value: object) -> Iterator[bytes]:
    """A lazy value may stand in a dict, a list or another lazy array."""
    try:
        yield _encode_eager(value)
    except _HoldsLazyValue:
        yield from _encode_lazy(value)


def _encode_lazy(value: object) -> Iterator[bytes]:
    if isinstance(value, LazyText):
        yield b'"'
        yield from (_encode_eager(part)[1:-1] for part in value.parts)
        yield b'"'
    elif isinstance(value, array):
        for start in range(0, len(value), SLICE):
            yield (b"," if start else b"[") + _encode_eager(value[start : start + SLICE])[1:-1]
        yield b"]"
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", _encode_eager(str(key)))
            yield from encode(item)
        yield b"}"
    elif isinstance(value, list | Iterator):
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b","
            yield from encode(item)
        yield b"]"
    else:
        raise TypeError(f"{type(value).__name__} has no form in JSON")


def event(data: Json, name: str | None = None) -> Iterable[bytes]:
    """One server-sent event."""
    head = b"event: %b\ndata: " % name.encode() if name else b"data: "
    try:
        return (b"%b%b\n\n" % (head, _on_one_line(_encode_eager(data))),)
    except _HoldsLazyValue:
        return chain([head], map(_on_one_line, _encode_lazy(data)), [b"\n\n"])


def _on_one_line(piece: bytes) -> bytes:
    if not piece.isascii():
        for raw, escaped in LINE_BREAKS:
            piece = piece.replace(raw, escaped)
    return piece
