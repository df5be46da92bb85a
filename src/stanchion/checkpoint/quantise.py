"""Quantises float weights as they load, for `--quantization int8` and `int4`."""

import numpy as np
from numpy.typing import NDArray

from stanchion.checkpoint.matrices import Format, Slice
from stanchion.ops import Linear
from stanchion.types.errors import StartupError

BITS = {"int8": 8, "int4": 4}
FORMATS = {8: Format("int8", 128), 4: Format("int4", 32)}
# vLLM names its kernels in --quantization too.
METHOD_ALIASES = {
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "gpt_oss_mxfp4": "mxfp4",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}


def bits_at_load(asked: str | None, stored: str | None) -> int | None:
    """From --quantization, and the checkpoint's own method."""
    if asked is None or METHOD_ALIASES.get(asked, asked) == stored:
        return None
    if stored is not None:
        raise StartupError(f"--quantization is {asked}, but the checkpoint is already {stored}")
    if asked not in BITS:
        raise StartupError(
            f"--quantization is {asked}, but the checkpoint is not quantised; "
            f"only {' and '.join(BITS)} can be applied at load"
        )
    return BITS[asked]


def format_at_load(linear: Linear, bits: int | None) -> Format | None:
    """None leaves it as it is stored."""
    return None if bits is None else FORMATS.get(max(bits, linear.min_bits))


def quantise(weights: NDArray[np.float32], format: Format) -> Slice:
    """Each row is rounded on its own, so the result does not depend on how rows are shared out."""
    rows, inputs = weights.shape
    padded = np.pad(weights, ((0, 0), (0, -inputs % format.group)))
    # A group to a column, because numpy is slow along a short last axis.
    groups = np.ascontiguousarray(padded.reshape(-1, format.group).T)
    top = 15 if format.kind == "int4" else 255
    low = np.minimum(groups.min(axis=0), 0)
    high = np.maximum(groups.max(axis=0), 0)
    scales = np.maximum((high - low) / top, 2**-24)
    if format.kind == "int4":
        scales = scales.astype(np.float16).astype(np.float32)
    zeros = np.rint(-low / scales).clip(0, top)
    np.rint(np.divide(groups, scales, out=groups), out=groups)
    groups += zeros
    values = groups.clip(0, top, out=groups).astype(np.uint8).T.reshape(rows, -1)[:, :inputs]
    return Slice(format, values, scales.reshape(rows, -1), zeros.astype(np.uint8).reshape(rows, -1))
