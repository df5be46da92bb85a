"""Ascend's W8A8 and W8A8_DYNAMIC, as msModelSlim writes them.

Only the weights' quantisation is kept. The static scale of the activations is divided back out.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stanchion.ops.backend import Vector
from stanchion.ops.formats import Format, Slice, whole_row
from stanchion.ops.protocol import Part
from stanchion.types.errors import StartupError
from stanchion.worker.checkpoint import FLOATS, Checkpoint, Expected, cut_rows
from stanchion.worker.layouts.floats import Layout

DESCRIPTION = "quant_model_description.json"


class Ascend(Layout):
    method = "ascend"
    adds_biases = True  # by smoothing outliers

    def __init__(self, checkpoint: Checkpoint, description: dict[str, Any]) -> None:
        super().__init__(checkpoint)
        self._description = description
        for key in ("kv_quant_type", "kv_cache_type", "fa_quant_type"):
            if description.get(key):
                raise StartupError(f"{DESCRIPTION}: {key} = {description[key]} is not supported")

    def holds(self, module: str) -> bool:
        kind = self._description.get(f"{module}.weight", "FLOAT")
        if kind not in ("FLOAT", "W8A8", "W8A8_DYNAMIC"):
            raise StartupError(
                f"{module} is of type {kind}; only W8A8 and W8A8_DYNAMIC are supported"
            )
        return bool(kind != "FLOAT")

    def _is_static(self, part: Part) -> bool:
        return bool(self._description[f"{part.name}.weight"] == "W8A8")

    def format(self, part: Part, inputs: int) -> Format:
        return Format("int8", whole_row(inputs))

    def tensors(self, part: Part, inputs: int) -> dict[str, Expected]:
        each_row, is_static = (part.outputs,), self._is_static(part)
        tensors = {
            "weight": Expected((part.outputs, inputs), ("I8",)),
            "weight_scale": Expected(each_row, required=not is_static),
            "weight_offset": Expected(each_row, (*FLOATS, "I8"), required=False),
        }
        static = {
            "input_scale": Expected((1,)),
            "input_offset": Expected((1,), (*FLOATS, "I8", "I32")),
            "deq_scale": Expected(each_row, ("F32", "I64")),
            "quant_bias": Expected(each_row, ("I32",)),
        }
        return tensors | static if is_static else tensors

    def slices(self, part: Part, inputs: int) -> Iterator[Slice]:
        offset = f"{part.name}.weight_offset"
        if offset in self.checkpoint and self.vector(offset).any():
            raise StartupError(f"{offset} is not zero, which is not supported")
        for rows in cut_rows(part.rows, inputs):
            if self._is_static(part):
                scales = self._output_scales(part, rows) / self.vector(f"{part.name}.input_scale")
            else:
                scales = self.vector(f"{part.name}.weight_scale", rows)
            values = self.checkpoint.read(f"{part.name}.weight", inputs, rows).view(np.uint8) ^ 128
            zeros = np.full((len(rows), 1), 128, np.uint8)
            yield Slice(self.format(part, inputs), values, scales[:, None], zeros)

    def bias(self, part: Part, inputs: int) -> Vector | None:
        stored = super().bias(part, inputs)
        if stored is not None or not self._is_static(part):
            return stored
        # quant_bias holds the float bias, less what the activations' offset adds to the product.
        read, name = self.checkpoint.read, part.name
        totals = [
            read(f"{name}.weight", inputs, r).sum(axis=1) for r in cut_rows(part.rows, inputs)
        ]
        added = np.concatenate([[], *totals]) * self.vector(f"{name}.input_offset")
        levels = read(f"{name}.quant_bias", 1, part.rows)[:, 0] + added
        return np.asarray(levels * self._output_scales(part, part.rows), np.float32)

    def _output_scales(self, part: Part, rows: range) -> Vector:
        stored = self.checkpoint.read(f"{part.name}.deq_scale", 1, rows)[:, 0]
        # float16 models keep a float32's bits in the low half of an int64.
        return stored.astype(np.uint32).view(np.float32) if stored.dtype == np.int64 else stored
