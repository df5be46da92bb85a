"""The few formats that weights take in memory, whatever checkpoint they came from."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

# Formats that numpy lacks are held as their bits. ml_dtypes has them, but importing it takes
# longer than loading a small model.
BFLOAT16 = np.dtype(np.uint16)

Kind = Literal["float32", "float16", "bfloat16", "fp8", "int8", "int4", "fp4"]

# The bits of a weight, and the bytes of a group's scale and zero.
SIZES: dict[Kind, tuple[int, int]] = {
    "float32": (32, 0),
    "float16": (16, 0),
    "bfloat16": (16, 0),
    "fp8": (8, 4),
    "int8": (8, 5),
    "int4": (4, 3),
    "fp4": (4, 1),
}

# Every group but NVFP4's is a multiple of this many inputs.
GROUP_UNIT = 32


@dataclass(frozen=True, slots=True)
class Format:
    """In the quantised kinds, each `group` inputs of a row share a scale. The last may be short."""

    kind: Kind
    group: int = 0

    @property
    def is_float(self) -> bool:
        return self.group == 0

    def row_bytes(self, inputs: int) -> int:
        """Before any padding or squeezing that a back end adds."""
        bits, group_bytes = SIZES[self.kind]
        return -(-inputs * bits // 8) + (self.group and -(-inputs // self.group) * group_bytes)


FLOAT32 = Format("float32")
NVFP4, MXFP4 = Format("fp4", 16), Format("fp4", 32)


@dataclass(frozen=True, slots=True)
class Slice:
    """Consecutive rows of a matrix. A quantised weight is (value - zero) * scale.

    int8 and int4 values are unsigned, one to a byte; fp8 values are e4m3 bits, with zeros of 0.
    int4 scales are exact in float16.

    fp4 values are e2m1 bits, one to a byte, with zeros of 0, and a row is whole groups. Its scales
    are bytes too: e4m3 bits without a sign in NVFP4, and s for 2^(s - 127) in MXFP4, never 0 or
    255. Each row is also multiplied by its factor, which a kernel can apply to the finished sum.
    """

    format: Format
    values: NDArray[Any]  # [rows, inputs]
    scales: NDArray[Any]  # [rows, groups], float32 but for fp4; a float format has no groups
    zeros: NDArray[np.uint8]  # [rows, groups]
    factors: NDArray[np.float32] | None = None  # [rows], in fp4 alone
    # [inputs], in int4 and int8 alone: column k meets input order[k]. A Linear's slices all have
    # the same, but each expert has its own.
    order: NDArray[np.int32] | None = None

    @classmethod
    def of_floats(cls, values: NDArray[Any]) -> "Slice":
        none = np.empty((len(values), 0), np.float32)
        return cls(float_format(values.dtype), values, none, none.astype(np.uint8))

    def __len__(self) -> int:
        return len(self.values)

    def every(self, step: int) -> "Slice":
        """The first row, and each `step`-th after it."""
        values, scales, zeros = self.values[::step], self.scales[::step], self.zeros[::step]
        factors = None if self.factors is None else self.factors[::step]
        return replace(self, values=values, scales=scales, zeros=zeros, factors=factors)

    def to_float32(self) -> NDArray[np.float32]:
        """With the inputs in the model's order."""
        if self.format.is_float:
            return to_float32(self.values)
        table, scales = LEVELS.get(self.format.kind), self.scales
        levels = self.values.astype(np.float32) if table is None else table[self.values]
        if self.factors is not None:
            scales = FP4_SCALES[self.format][scales] * self.factors[:, None]
        group = np.arange(self.values.shape[1]) // self.format.group
        weights = (levels - self.zeros[:, group]) * scales[:, group]
        if self.order is not None:
            weights = weights[:, np.argsort(self.order)]
        return np.ascontiguousarray(weights, np.float32)


def float_format(dtype: np.dtype[Any]) -> Format:
    if dtype == BFLOAT16:
        return Format("bfloat16")
    return Format("float16") if dtype == np.float16 else FLOAT32


def whole_row(inputs: int) -> int:
    """The group that gives each row one scale."""
    return -(-inputs // GROUP_UNIT) * GROUP_UNIT


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == BFLOAT16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def _fp8_value(bits: int) -> float:
    exponent, mantissa = bits >> 3 & 15, bits & 7
    size = math.ldexp(8 + mantissa, exponent - 10) if exponent else math.ldexp(mantissa, -9)
    return math.nan if bits & 127 == 127 else math.copysign(size, 127.5 - bits)


FP8_VALUES = np.array([_fp8_value(bits) for bits in range(256)], np.float32)
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
LEVELS = {"fp8": FP8_VALUES, "fp4": FP4_VALUES}
FP4_SCALES = {NVFP4: FP8_VALUES, MXFP4: (np.arange(256, dtype=np.uint32) << 23).view(np.float32)}
