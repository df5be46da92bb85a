"""Quantises float weights as they load, for `--quantization int8` and `int4`."""

import numpy as np
from numpy.typing import NDArray

from stanchion.ops.formats import Format, Slice

FORMATS = {8: Format("int8", 128), 4: Format("int4", 32)}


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
