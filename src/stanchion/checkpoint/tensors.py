"""Reads tensors from safetensors files, in slices."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
from numpy.typing import NDArray

from stanchion.checkpoint.folder import why_unreadable
from stanchion.checkpoint.matrices import BFLOAT16, to_float32
from stanchion.types.errors import StartupError

SLICE_VALUES = 1 << 20

DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": BFLOAT16,
    "F8_E4M3": np.dtype(np.uint8),
    "F8_E8M0": np.dtype(np.uint8),
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}
FLOATS = ("F32", "F16", "BF16")


@dataclass(frozen=True, slots=True)
class Tensor:
    """Read rather than mapped: mapped pages would count as memory, and fault if a file shrank."""

    path: Path
    version: tuple[int, int]  # of the file, when its header was read
    offset: int
    kind: str
    shape: tuple[int, ...]

    def read(self, width: int = 1, rows: range | None = None) -> NDArray[Any]:
        """As a matrix of this width, or some consecutive rows of that."""
        dtype = DTYPES[self.kind]
        rows = range(math.prod(self.shape) // width) if rows is None else rows
        offset = self.offset + rows.start * width * dtype.itemsize
        with self.path.open("rb") as file:
            values = np.fromfile(file, dtype, len(rows) * width, offset=offset)
            if _version(file) != self.version:
                raise StartupError(f"{self.path} changed while it was being read")
        return values.reshape(len(rows), width)

    def floats(self, width: int = 1, rows: range | None = None) -> NDArray[np.float32]:
        return to_float32(self.read(width, rows))

    def split(self, count: int) -> list["Tensor"]:
        """Into equal parts along its first axis."""
        shape = self.shape[0] // count, *self.shape[1:]
        size = math.prod(shape) * DTYPES[self.kind].itemsize
        return [replace(self, offset=self.offset + i * size, shape=shape) for i in range(count)]

    def equals(self, other: "Tensor") -> bool:
        if self.shape != other.shape or not {self.kind, other.kind} <= set(FLOATS):
            return False
        pieces = cut_rows(range(math.prod(self.shape)), 1)
        return all(np.array_equal(self.floats(1, own), other.floats(1, own)) for own in pieces)


@dataclass(frozen=True, slots=True)
class Turned(Tensor):
    """Consecutive columns of a stored matrix, as rows."""

    whole: Tensor
    first: int

    @classmethod
    def of(cls, whole: Tensor, count: int) -> list[Tensor]:
        """All its columns, in equal parts."""
        place = whole.path, whole.version, whole.offset, whole.kind
        shape = whole.shape[1] // count, whole.shape[0]
        return [cls(*place, shape, whole, index * shape[0]) for index in range(count)]

    def read(self, width: int = 1, rows: range | None = None) -> NDArray[Any]:
        own = self.whole.read(self.whole.shape[1]).T[self.first :][: self.shape[0]]
        values = np.ascontiguousarray(own).reshape(-1, width)
        return values if rows is None else values[rows.start : rows.stop]


Tensors = Mapping[str, Tensor]


@dataclass(frozen=True, slots=True)
class Expected:
    shape: tuple[int, ...]
    kinds: tuple[str, ...] = FLOATS
    required: bool = True

    def fault(self, name: str, tensor: Tensor | None) -> str | None:
        if tensor is None:
            return f"the checkpoint lacks the tensor {name}" if self.required else None
        # Writers disagree on axes of length one, as in [n] and [n, 1].
        if [n for n in tensor.shape if n != 1] != [n for n in self.shape if n != 1]:
            return (
                f"the tensor {name} has shape {list(tensor.shape)}; "
                f"the config implies {list(self.shape)}"
            )
        if tensor.kind not in self.kinds:
            return (
                f"the tensor {name} has the unsupported type {tensor.kind}; "
                f"the config implies {' or '.join(self.kinds)}"
            )
        return None


def check(
    tensors: Tensors, expected: Mapping[str, Expected], ignores: Callable[[str], bool]
) -> None:
    """Refuse a checkpoint that does not hold exactly the expected tensors."""
    for name, wanted in expected.items():
        if fault := wanted.fault(name, tensors.get(name)):
            raise StartupError(fault)
    for name in tensors:
        if name not in expected and not ignores(name):
            raise StartupError(f"the checkpoint has a tensor that the model lacks: {name}")


def cut_rows(rows: range, width: int) -> Iterator[range]:
    height = max(1, SLICE_VALUES // width)
    return (rows[first : first + height] for first in range(0, len(rows), height))


def read_headers(paths: Iterable[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        for name, tensor in _read_header(path).items():
            if tensors.setdefault(name, tensor) is not tensor:
                other = tensors[name].path.name
                raise StartupError(f"the tensor {name} is in both {other} and {path.name}")
    return tensors


def _read_header(path: Path) -> dict[str, Tensor]:
    try:
        # The library checks the header against the file, but does not tell the offsets.
        safetensors.safe_open(path, "numpy")
        with path.open("rb") as file:
            version, length = _version(file), int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except FileNotFoundError:
        raise StartupError(f"the checkpoint's file {path} is missing") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise StartupError(f"{path} is damaged: {why_unreadable(path, error)}") from None
    header.pop("__metadata__", None)
    return {
        name: Tensor(path, version, 8 + length + t["data_offsets"][0], t["dtype"], (*t["shape"],))
        for name, t in header.items()
    }


def _version(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
