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

SLICE_BYTES = 4 << 20

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": BFLOAT16,
}


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path
    offset: int
    kind: str
    shape: tuple[int, ...]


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

    def check(self, shapes: Mapping[str, tuple[int, ...]], ignores: Callable[[str], bool]) -> None:
        """Refuse a checkpoint that does not hold exactly these tensors."""
        for name, shape in shapes.items():
            if name not in self:
                raise StartupError(f"the checkpoint lacks the tensor {name}")
            if (found := self._entries[name].shape) != shape:
                raise StartupError(
                    f"the tensor {name} has shape {list(found)}; config.json implies {list(shape)}"
                )
            self.dtype(name)
        for name in self._entries:
            if name not in shapes and not ignores(name):
                raise StartupError(f"the checkpoint has a tensor that the model lacks: {name}")

    def equal(self, first: str, second: str) -> bool:
        a, b = self._entries[first], self._entries[second]
        if (a.kind, a.shape) != (b.kind, b.shape):
            return False
        return all(map(np.array_equal, self.read_slices(first), self.read_slices(second)))

    def dtype(self, name: str) -> np.dtype[Any]:
        kind = self._entries[name].kind
        if kind not in FLOAT_TYPES:
            raise StartupError(f"the tensor {name} has the unsupported type {kind}")
        return FLOAT_TYPES[kind]

    def read(self, name: str) -> NDArray[Any]:
        return self._read(name, 0, self._entries[name].shape)

    def read_slices(self, name: str) -> Iterator[NDArray[Any]]:
        rows, *rest = self._entries[name].shape
        row_bytes = math.prod(rest) * self.dtype(name).itemsize
        height = max(1, SLICE_BYTES // row_bytes)
        for first in range(0, rows, height):
            yield self._read(name, first * row_bytes, (min(height, rows - first), *rest))

    def _read(self, name: str, offset: int, shape: tuple[int, ...]) -> NDArray[Any]:
        entry, count = self._entries[name], math.prod(shape)
        values = np.fromfile(entry.path, self.dtype(name), count, offset=entry.offset + offset)
        if len(values) != count:
            raise StartupError(f"{entry.path} is damaged: it ends inside the tensor {name}")
        return values.reshape(shape)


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
