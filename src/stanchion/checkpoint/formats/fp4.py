"""NVFP4 and MXFP4: two e2m1 values to a byte, the earlier input in the low half."""

from dataclasses import dataclass

import numpy as np

from stanchion.checkpoint.formats.encoding import Encoding, Module, ReadRows
from stanchion.checkpoint.formats.packed import unpack
from stanchion.checkpoint.matrices import MXFP4, NVFP4, Format, Slice
from stanchion.checkpoint.tensors import Expected


@dataclass(frozen=True)
class Fp4(Encoding):
    kind: Format
    values: str
    factor: str | None = None  # the tensor that scales the whole module
    divides: bool = False

    def tensors(self, module: Module) -> dict[str, Expected]:
        groups = -(-module.inputs // self.kind.group)
        scale_kinds = ("F8_E4M3",) if self.kind == NVFP4 else ("U8", "F8_E8M0")
        tensors = {
            self.values: Expected((module.outputs, groups * self.kind.group // 2), ("U8",)),
            "weight_scale": Expected((module.outputs, groups), scale_kinds),
        }
        return tensors | {self.factor: Expected((1,))} if self.factor else tensors

    def format(self, inputs: int) -> Format:
        return self.kind

    def open(self, module: Module) -> ReadRows:
        groups, rest = divmod(module.inputs, self.kind.group)
        if rest:
            raise module.refuse(self.values, f"has rows that are no multiple of {self.kind.group}")
        factor = module[self.factor].floats()[0, 0] if self.factor else np.float32(1)
        if self.factor and not (np.isfinite(factor) and (factor or not self.divides)):
            raise module.refuse(self.factor, f"is {factor}")

        def read(rows: range) -> Slice:
            scales = module["weight_scale"].read(groups, rows)
            if scales.max() >= (127 if self.kind == NVFP4 else 255):
                raise module.refuse("weight_scale", "holds NaN or a negative scale")
            if self.kind == MXFP4:
                scales = np.maximum(scales, 1)  # 2^-127 is subnormal, and marks a group of zeros
            values = unpack(module[self.values].read(module.inputs // 2, rows), 4)
            factors = np.full(len(rows), 1 / factor if self.divides else factor, np.float32)
            return Slice(self.kind, values, scales, np.zeros_like(scales), factors)

        return read


PACKED_MXFP4 = Fp4(MXFP4, "weight_packed")
PACKED_NVFP4 = Fp4(NVFP4, "weight_packed", "weight_global_scale", divides=True)
MODELOPT_NVFP4 = Fp4(NVFP4, "weight", "weight_scale_2")
