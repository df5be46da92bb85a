"""A batch job's results, which are also the record of how far it has come."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from stanchion.api.encoding import Json
from stanchion.cli.batch_input import Line
from stanchion.types.errors import CommandError, StartupError

ROW_START = b'{"id":"batch_req_'
# A line's key, and the digest of the weights, which the first release did not write.
ROW_ID = re.compile(re.escape(ROW_START.decode()) + r'([0-9a-f]{32})(?:_([0-9a-f]+))?"')
SUCCESS_END = b'"error":null}'
PIECE_BYTES = 1 << 20  # a row may be far larger than the memory that made it


@dataclass(frozen=True, slots=True)
class Row:
    """One that an earlier run wrote."""

    key: str | None  # None if it is no row of ours
    weights: str | None
    is_error: bool
    start: int
    end: int


def read_rows(path: Path) -> Iterator[Row]:
    """All but a last one that a kill cut short, or a power cut left as NUL bytes."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        start = 0
        while head := file.readline(PIECE_BYTES):
            if head.isspace():
                continue
            tail, has_hole, is_stub = head, b"\0" in head, ROW_START.startswith(head.rstrip(b"\0"))
            while not tail.endswith(b"\n") and (piece := file.readline(PIECE_BYTES)):
                tail, has_hole = tail[-32:] + piece, has_hole or b"\0" in piece
                is_stub = is_stub and not piece.strip(b"\0")
            if has_hole or not tail.endswith(b"\n"):
                written = head.partition(b"\0")[0][: len(ROW_START)]
                # Other files start with a brace and a NUL too, such as JSON in UTF-16.
                if ROW_START.startswith(written) and (start or written == ROW_START or is_stub):
                    return
            match = ROW_ID.match(head[:100].decode(errors="replace"))
            key, weights = match.groups() if match else (None, None)
            yield Row(key, weights, not tail.rstrip().endswith(SUCCESS_END), start, file.tell())
            start = file.tell()


class Output:
    """Rows are appended in the input's order, so the rows present are the lines done."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self.rows = self.errors = 0
        self._size = self._row_start = 0

    def earlier_rows(self) -> Iterator[Row]:
        return read_rows(self.path)

    def keep(self, row: Row) -> None:
        """Count the next of the earlier rows as done."""
        self._size = row.end
        self._end_row(row.is_error)

    def drop_rest(self) -> None:
        """Cut off all that follows the last finished row."""
        if self.path.is_file():
            with self._writing():
                self._size = self._file.truncate(self._row_start)
        elif self._size > self._row_start:
            self.write(b"\n")  # a pipe cannot take it back

    def begin_row(self, line: Line, weights: str, custom_id: object, status: int) -> bytes:
        """What comes before the body."""
        fields = f'{line.key}_{weights}","custom_id":'.encode() + msgspec.json.encode(custom_id)
        response = f',"response":{{"status_code":{status},"request_id":"{line.key}","body":'
        return ROW_START + fields + response.encode()

    def end_row(self, data: bytes, error: Json | None = None) -> None:
        self.write(b'%b},"error":%b}\n' % (data, msgspec.json.encode(error)))
        self._end_row(error is not None)

    def copy(self, row: Row, source: Path) -> None:
        with source.open("rb") as file:
            file.seek(row.start)
            for start in range(row.start, row.end, PIECE_BYTES):
                self.write(file.read(min(PIECE_BYTES, row.end - start)))
        self._end_row(row.is_error)

    def write(self, data: bytes) -> None:
        with self._writing():
            written = 0
            while written < len(data):
                written += self._file.write(data[written:])
        self._size += written

    def replace(self, other: "Output") -> None:
        with self._writing():
            os.fsync(self._file.fileno())  # or a power cut could lose both
            shutil.copymode(other.path, self.path)
            self.path.replace(other.path.resolve())

    def _end_row(self, is_error: bool) -> None:
        self._row_start = self._size
        self.rows += 1
        self.errors += is_error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"cannot write {self.path}: {error.strerror}"
            raise CommandError(f"{problem}; the same command resumes the job") from None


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
