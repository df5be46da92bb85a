"""Quantises float weights as they load, for `--quantization int8` and `int4`."""

import numpy as np
from numpy.typing import NDArray

from stanchion.ops.formats import Format, Slice

FORMATS = {8: Format("int8", 128), 4: Format("int4", 32)}


def quantise(weights: NDArray[np.float32], format: Format) -> Slice:
    """Each row is rounded on its own, so the result does not depend on how rows are shared out."""
    rows, inputs = weights.shape
    padded = np.pad(weights, ((0, 0), (0, -inputs % format.group)))
    groups = padded.reshape(rows, -1, format.group)
    top = 15 if format.kind == "int4" else 255
    low = np.minimum(groups.min(axis=2, keepdims=True), 0)
    high = np.maximum(groups.max(axis=2, keepdims=True), 0)
    scales = np.maximum((high - low) / top, 2**-24)
    if format.kind == "int4":
        scales = scales.astype(np.float16).astype(np.float32)
    zeros = np.rint(-low / scales).clip(0, top)
    values = (np.rint(groups / scales) + zeros).clip(0, top).astype(np.uint8)
    values = values.reshape(rows, -1)[:, :inputs]
    return Slice(format, values, scales[..., 0], zeros[..., 0].astype(np.uint8))
