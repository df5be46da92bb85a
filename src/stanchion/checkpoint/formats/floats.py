"""Modules that are stored as floats, which quantised checkpoints have too."""

from dataclasses import dataclass

from stanchion.checkpoint.formats.encoding import Encoding, Module, ReadRows
from stanchion.checkpoint.matrices import Format, Slice, float_format
from stanchion.checkpoint.tensors import DTYPES, Expected


@dataclass(frozen=True)
class Unquantised(Encoding):
    kind: str

    def tensors(self, module: Module) -> dict[str, Expected]:
        shape = module.outputs, module.inputs
        return {"weight": Expected(shape[::-1] if module.transposed else shape, (self.kind,))}

    def format(self, inputs: int) -> Format:
        return float_format(DTYPES[self.kind])

    def open(self, module: Module) -> ReadRows:
        if module.transposed:
            whole = module["weight"].read(module.outputs).T
            return lambda rows: Slice.of_floats(whole[rows.start : rows.stop])
        return lambda rows: Slice.of_floats(module["weight"].read(module.inputs, rows))


UNQUANTISED = {
    "bfloat16": Unquantised("BF16"),
    "float16": Unquantised("F16"),
    "float32": Unquantised("F32"),
}
