"""Ascend's W8A8, static and dynamic, as msModelSlim writes them.

Only the weights' quantisation is kept. The static scale of the activations is divided back out.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stanchion.checkpoint.formats.encoding import Encoding, Module, ReadRows
from stanchion.checkpoint.formats.scaled import SIGN
from stanchion.checkpoint.matrices import Format, Slice, whole_row
from stanchion.checkpoint.source import Floats
from stanchion.checkpoint.tensors import FLOATS, Expected, Tensor, cut_rows
from stanchion.ops import Call, Linear, Norm, costs
from stanchion.types.errors import StartupError


@dataclass(frozen=True)
class AscendInt8(Encoding):
    is_static: bool

    def format(self, inputs: int) -> Format:
        return Format("int8", whole_row(inputs))

    def tensors(self, module: Module) -> dict[str, Expected]:
        each_row = (module.outputs,)
        tensors = {
            "weight": Expected((module.outputs, module.inputs), ("I8",)),
            "weight_scale": Expected(each_row, required=not self.is_static),
            "weight_offset": Expected(each_row, (*FLOATS, "I8"), required=False),
        }
        static = {
            "input_scale": Expected((1,)),
            "input_offset": Expected((1,), (*FLOATS, "I8", "I32")),
            "deq_scale": Expected(each_row, ("F32", "I64")),
            "quant_bias": Expected(each_row, ("I32",)),
            "bias": Expected(each_row, required=False),
        }
        return tensors | static if self.is_static else tensors

    def open(self, module: Module) -> ReadRows:
        if (offsets := module.get("weight_offset")) and offsets.floats().any():
            raise module.refuse("weight_offset", "is not zero, which is not supported")
        if self.is_static:
            scales = _output_scales(module)[:, None] / module["input_scale"].floats()
        else:
            scales = module["weight_scale"].floats()

        def read(rows: range) -> Slice:
            values = module["weight"].read(module.inputs, rows).view(np.uint8) ^ SIGN
            zeros = np.full((len(rows), 1), SIGN)
            return Slice(self.format(module.inputs), values, scales[rows.start : rows.stop], zeros)

        return read

    def bias(self, module: Module) -> Floats | None:
        stored = super().bias(module)
        if stored is not None or not self.is_static:
            return stored
        # quant_bias holds the float bias, less what the activations' offset adds to the product.
        pieces = cut_rows(range(module.outputs), module.inputs)
        totals = [module["weight"].read(module.inputs, rows).sum(axis=1) for rows in pieces]
        added = np.concatenate(totals) * module["input_offset"].floats()[0]
        levels = module["quant_bias"].read()[:, 0] + added
        return np.asarray(levels * _output_scales(module), np.float32)


def _output_scales(module: Module) -> Floats:
    stored = module["deq_scale"].read()[:, 0]
    # float16 models keep a float32's bits in the low half of an int64.
    return stored.astype(np.uint32).view(np.float32) if stored.dtype == np.int64 else stored


def choose_norms(tensors: dict[str, Tensor], calls: Sequence[Call]) -> None:
    """Older output has each norm twice: smoothed, as `.module`, and as it was.

    Quantised modules were fitted to the first, and those left as floats to the second.
    """
    readers = defaultdict(list)
    for call in calls:
        for value in call.inputs[:1]:
            readers[value].append(call)
    for call in calls:
        if not (isinstance(call.op, Norm) and f"{call.op.name}.module.weight" in tensors):
            continue
        name, linears = call.op.name, costs.weights(readers[call.output], Linear)
        weight, bias = (tensors.pop(f"{name}.module.{end}", None) for end in ("weight", "bias"))
        stored = (tensors.get(f"{part.name}.weight") for each in linears for part in each.parts)
        are_quantised = {tensor.kind == "I8" for tensor in stored if tensor}
        original = tensors.get(f"{name}.weight")
        assert weight is not None
        if original and are_quantised == {False}:
            continue
        is_same = original is None or (weight.equals(original) and not (bias and bias.read().any()))
        if len(are_quantised) > 1 and not is_same:
            raise StartupError(
                f"{name} feeds both quantised and float modules, which need different weights "
                "from it; that is not supported"
            )
        tensors[f"{name}.weight"] = weight
        if bias:
            tensors[f"{name}.bias"] = bias
