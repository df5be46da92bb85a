"""Modules that are stored as floats, which quantised checkpoints have too."""

from collections.abc import Iterator
from typing import ClassVar

from stanchion.ops.backend import Vector
from stanchion.ops.formats import Format, Slice, float_format, to_float32
from stanchion.ops.protocol import Part
from stanchion.worker.checkpoint import Checkpoint, Expected, cut_rows


class Layout:
    """Reads floats. A subclass reads the modules for which `holds` is true."""

    method: ClassVar[str | None] = None
    adds_biases: ClassVar[bool] = False  # to modules and norms that had none

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def holds(self, module: str) -> bool:
        return True

    def tensors(self, part: Part, inputs: int) -> dict[str, Expected]:
        """By the last part of their names."""
        return {"weight": Expected((part.outputs, inputs))}

    def format(self, part: Part, inputs: int) -> Format:
        return float_format(self.checkpoint.dtype(f"{part.name}.weight"))

    def slices(self, part: Part, inputs: int) -> Iterator[Slice]:
        for rows in cut_rows(part.rows, inputs):
            yield Slice.of_floats(self.checkpoint.read(f"{part.name}.weight", inputs, rows))

    def bias(self, part: Part, inputs: int) -> Vector | None:
        name = f"{part.name}.bias"
        return self.vector(name, part.rows) if name in self.checkpoint else None

    def vector(self, name: str, rows: range | None = None) -> Vector:
        return to_float32(self.checkpoint.read(name, 1, rows))[:, 0]
