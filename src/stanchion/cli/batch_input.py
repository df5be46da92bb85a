"""A batch job's files. The output is also the record of how far the job has come."""

import fcntl
import hashlib
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from stanchion.types import limits
from stanchion.types.errors import StartupError

ID_PREFIX = "batch_req_"
ROW_START = f'{{"id":"{ID_PREFIX}'.encode()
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


class Output:
    """Rows are appended in the input's order, so the rows present are the lines done."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self.rows = self.failures = 0

    def resume(self, lines: Iterator[Line]) -> None:
        """Take from `lines` those that an earlier run answered."""
        if not self._path.is_file():
            return
        end = 0
        with self._path.open("rb") as earlier:
            for row in earlier:
                if not row.endswith(b"\n") and ROW_START.startswith(row[: len(ROW_START)]):
                    os.truncate(self._path, end)  # the run was killed as it wrote this row
                    return
                line = next(lines, None)
                if line is None or not row.startswith(b'%b%b"' % (ROW_START, line.key.encode())):
                    raise StartupError(
                        f"line {self.rows + 1} of {self._path} is not from this input, model and "
                        "seed, so the job cannot resume; remove the file or name another with -o"
                    )
                self._count(row)
                end += len(row)

    @staticmethod
    def encode(line: Line, custom_id: object, response: Any, error: Any) -> bytes:
        row = {"id": ID_PREFIX + line.key, "custom_id": custom_id, "response": response}
        return msgspec.json.encode(row | {"error": error}) + b"\n"

    def append(self, row: bytes) -> None:
        try:
            written = 0
            while written < len(row):
                written += self._file.write(row[written:])
        except OSError as error:
            raise StartupError(f"cannot write {self._path}: {error.strerror}") from None
        self._count(row)

    def _count(self, row: bytes) -> None:
        self.rows += 1
        self.failures += not row.endswith(b'"error":null}\n')


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    try:
        file = path.open("ab", buffering=0)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None
    with file:
        try:
            if path.is_file():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another job is writing {path}") from None
        except OSError:
            pass  # some network file systems have no locks
        yield Output(path, file)
