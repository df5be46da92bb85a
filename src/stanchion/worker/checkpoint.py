"""Reads tensors from safetensors files, in slices."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from stanchion.folder import weight_files
from stanchion.ops.formats import BFLOAT16
from stanchion.types.errors import StartupError

SLICE_VALUES = 1 << 20

DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": BFLOAT16,
    "F8_E4M3": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}
FLOATS = ("F32", "F16", "BF16")


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path
    offset: int
    kind: str
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Expected:
    shape: tuple[int, ...]
    kinds: tuple[str, ...] = FLOATS
    required: bool = True

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Writers disagree on axes of length one, as in [n] and [n, 1]."""
        return [n for n in shape if n != 1] == [n for n in self.shape if n != 1]


class Checkpoint:
    """Reads rather than maps: mapped pages would count as memory, and fault if a file shrank."""

    def __init__(self, folder: Path) -> None:
        self._entries: dict[str, Entry] = {}
        paths = weight_files(folder)
        if not paths:
            raise StartupError(f"{folder} has no .safetensors file")
        for path in paths:
            for name, entry in _read_header(path).items():
                if self._entries.setdefault(name, entry) is not entry:
                    other = self._entries[name].path.name
                    raise StartupError(f"the tensor {name} is in both {other} and {path.name}")

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def check(self, expected: Mapping[str, Expected], ignores: Callable[[str], bool]) -> None:
        """Refuse a checkpoint that does not hold exactly these tensors."""
        for name, wanted in expected.items():
            entry = self._entries.get(name)
            if entry is None:
                if wanted.required:
                    raise StartupError(f"the checkpoint lacks the tensor {name}")
            elif not wanted.fits(entry.shape):
                raise StartupError(
                    f"the tensor {name} has shape {list(entry.shape)}; "
                    f"the config implies {list(wanted.shape)}"
                )
            elif entry.kind not in wanted.kinds:
                raise StartupError(
                    f"the tensor {name} has the unsupported type {entry.kind}; "
                    f"the config implies {' or '.join(wanted.kinds)}"
                )
        for name in self._entries:
            if name not in expected and not ignores(name):
                raise StartupError(f"the checkpoint has a tensor that the model lacks: {name}")

    def equal(self, first: str, second: str) -> bool:
        a, b = self._entries[first], self._entries[second]
        if (a.kind, a.shape) != (b.kind, b.shape) or a.kind not in DTYPES or len(a.shape) != 2:
            return False
        height, width = a.shape
        return all(
            np.array_equal(self.read(first, width, rows), self.read(second, width, rows))
            for rows in cut_rows(range(height), width)
        )

    def dtype(self, name: str) -> np.dtype[Any]:
        return DTYPES[self._entries[name].kind]

    def read(self, name: str, width: int = 1, rows: range | None = None) -> NDArray[Any]:
        """The tensor as a matrix of this width, or some rows of that."""
        entry, dtype = self._entries[name], self.dtype(name)
        rows = range(math.prod(entry.shape) // width) if rows is None else rows
        offset = entry.offset + rows.start * width * dtype.itemsize
        values = np.fromfile(entry.path, dtype, len(rows) * width, offset=offset)
        if len(values) != len(rows) * width:
            raise StartupError(f"{entry.path} is damaged: it ends inside the tensor {name}")
        return values.reshape(len(rows), width)


def cut_rows(rows: range, width: int) -> Iterator[range]:
    height = max(1, SLICE_VALUES // width)
    return (rows[first : first + height] for first in range(0, len(rows), height))


def _read_header(path: Path) -> dict[str, Entry]:
    try:
        # The library checks the header against the file, but does not tell the offsets.
        safetensors.safe_open(path, "numpy")
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except FileNotFoundError:
        raise StartupError(f"the checkpoint's file {path} is missing") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise StartupError(f"{path} is damaged: {error}") from None
    header.pop("__metadata__", None)
    return {
        name: Entry(path, 8 + length + info["data_offsets"][0], info["dtype"], tuple(info["shape"]))
        for name, info in header.items()
    }
