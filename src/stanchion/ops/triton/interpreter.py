"""Makes Triton's interpreter keep the one property of tensor cores that the kernels rely on."""

from typing import Any

import numpy as np
from triton.runtime import interpreter


def fix_order_of_sums() -> None:
    """Its dot product calls BLAS, where the order of a sum depends on the row's place in a tile."""

    def dot(builder: Any, a: Any, b: Any, start: Any, *precision: Any) -> Any:
        left, right = (np.ascontiguousarray(x.data, start.data.dtype) for x in (a, b))
        total = np.einsum("ik,kj->ij", left, right) + start.data
        return interpreter.TensorHandle(total, start.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = dot
