"""FP8 and int8, a byte to a weight, with a scale for the tensor, each row, group or block."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from stanchion.checkpoint.formats.encoding import Encoding, Module, ReadRows, count_groups
from stanchion.checkpoint.matrices import Format, Slice, whole_row
from stanchion.checkpoint.tensors import FLOATS, Expected

KINDS = {"fp8": "F8_E4M3", "int8": "I8"}
SIGN = np.uint8(128)  # flipping it adds 128 to a signed byte


@dataclass(frozen=True)
class Scaled(Encoding):
    """A scale covers `height` rows and `group` inputs, where 0 means all of them."""

    kind: Literal["fp8", "int8"]
    height: int = 0
    group: int = 0
    scale: str = "weight_scale"  # as weight_scale_inv too, it multiplies

    def _grid(self, module: Module) -> tuple[int, int]:
        return count_groups(module.outputs, self.height), count_groups(module.inputs, self.group)

    def tensors(self, module: Module) -> dict[str, Expected]:
        grid, kind = self._grid(module), KINDS[self.kind]
        zero_kinds = (kind,) if self.kind == "int8" else (kind, "I8", *FLOATS)
        return {
            "weight": Expected((module.outputs, module.inputs), (kind,)),
            self.scale: Expected(grid),
            "weight_zero_point": Expected(grid, zero_kinds, required=False),
        }

    def format(self, inputs: int) -> Format:
        return Format(self.kind, self.group or whole_row(inputs))

    def open(self, module: Module) -> ReadRows:
        groups = self._grid(module)[1]
        scales = module[self.scale].floats(groups)
        zeros = np.zeros_like(scales, np.uint8)
        if stored_zeros := module.get("weight_zero_point"):
            if self.kind == "int8":
                zeros = stored_zeros.read(groups).view(np.uint8)
            elif stored_zeros.read().any():
                raise module.refuse("weight_zero_point", "is not zero, which is not supported")

        def read(rows: range) -> Slice:
            values = module["weight"].read(module.inputs, rows).view(np.uint8)
            blocks = np.asarray(rows) // (self.height or module.outputs)
            own_zeros = zeros[blocks]
            if self.kind == "int8":
                values, own_zeros = values ^ SIGN, own_zeros ^ SIGN
            elif (values & 127).max() == 127:  # the kernels would read it as 480
                raise module.refuse("weight", "holds NaN")
            return Slice(self.format(module.inputs), values, scales[blocks], own_zeros)

        return read
