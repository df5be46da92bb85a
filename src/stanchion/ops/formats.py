"""Number formats that numpy lacks, held as their bits.

ml_dtypes has them, but importing it takes longer than loading a small model.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BFLOAT16 = np.dtype(np.uint16)


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == BFLOAT16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)
