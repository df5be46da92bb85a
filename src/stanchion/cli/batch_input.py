"""Reads a batch job's requests, a line at a time."""

import hashlib
import io
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stanchion.types import limits
from stanchion.types.errors import StartupError

PADDING = " \t\r\n\ufeff\x1a\xa0"  # joined files have a byte-order mark in the middle


@dataclass(frozen=True, slots=True)
class Line:
    number: int  # in the file, from 1
    place: int  # among the lines that are not blank, from 0
    content: bytes  # in UTF-8, if the file's own encoding was sound
    key: str  # of the job, the place and the content


def read_lines(path: Path, job: str) -> Iterator[Line]:
    """Each line that is not blank. One that is too long is cut just past the limit."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    encoding = json.detect_encoding(file.peek(4)[:4])
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    with io.TextIOWrapper(file, encoding, errors) as text:
        number = place = 0
        while line := text.readline(limits.MAX_BODY_BYTES + 1):
            number, rest = number + 1, line
            while rest and not rest.endswith("\n"):
                rest = text.readline(limits.MAX_BODY_BYTES)
            if content := line.strip(PADDING).encode(errors="surrogateescape"):
                key = hashlib.sha256(f"{job!a} {place} ".encode() + content).hexdigest()[:32]
                yield Line(number, place, content, key)
                place += 1


def checked(path: Path, lines: Iterator[Line]) -> Iterator[Line]:
    """Refuses a file whose form would make an error of every line."""
    first = list(itertools.islice(lines, 2))
    if not first:
        raise StartupError(f"{path} holds no requests")
    start = first[0].content
    if start.startswith(b"[") and not (start.endswith(b"]") and len(first) > 1):
        raise StartupError(f"{path} is a JSON array; give one request a line, as `jq -c .[]` does")
    if start == b"{":
        raise StartupError(f"{path} is indented JSON; give one request a line, as `jq -c .` does")
    return itertools.chain(first, lines)
