"""The few formats that weights take in memory, whatever checkpoint they came from."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

# Formats that numpy lacks are held as their bits. ml_dtypes has them, but importing it takes
# longer than loading a small model.
BFLOAT16 = np.dtype(np.uint16)

Kind = Literal["float32", "float16", "bfloat16", "fp8", "int8", "int4"]

# Every group is a multiple of this many inputs.
GROUP_UNIT = 32


@dataclass(frozen=True, slots=True)
class Format:
    """In the quantised kinds, each `group` inputs of a row share a scale. The last may be short."""

    kind: Kind
    group: int = 0

    @property
    def is_float(self) -> bool:
        return self.group == 0


FLOAT32 = Format("float32")


@dataclass(frozen=True, slots=True)
class Slice:
    """Consecutive rows of a matrix. A quantised weight is (value - zero) * scale.

    int8 and int4 values are unsigned, one to a byte; fp8 values are e4m3 bits, with zeros of 0.
    int4 scales are exact in float16.
    """

    format: Format
    values: NDArray[Any]  # [rows, inputs]
    scales: NDArray[np.float32]  # [rows, groups]; a float format has no groups
    zeros: NDArray[np.uint8]  # [rows, groups]

    @classmethod
    def of_floats(cls, values: NDArray[Any]) -> "Slice":
        none = np.empty((len(values), 0), np.float32)
        return cls(float_format(values.dtype), values, none, none.astype(np.uint8))

    def __len__(self) -> int:
        return len(self.values)

    def to_float32(self) -> NDArray[np.float32]:
        if self.format.is_float:
            return to_float32(self.values)
        levels = FP8_VALUES[self.values] if self.format.kind == "fp8" else self.values
        group = np.arange(self.values.shape[1]) // self.format.group
        weights = (levels.astype(np.float32) - self.zeros[:, group]) * self.scales[:, group]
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
