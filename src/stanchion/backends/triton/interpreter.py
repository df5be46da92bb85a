"""Mends Triton's interpreter, which runs the kernels on a CPU for tests."""

import functools
from typing import Any

import numpy as np
import triton
from triton.runtime import interpreter


@functools.cache
def mend() -> None:
    interpreter.InterpreterBuilder.create_dot = _dot
    if triton.__version__.startswith("3.6."):
        _read_loop_bounds_as_items()


def _dot(builder: Any, a: Any, b: Any, start: Any, *precision: Any) -> Any:
    """Its own calls BLAS, where the order of a sum depends on the row's place in its tile."""
    left, right = (np.ascontiguousarray(x.data, start.data.dtype) for x in (a, b))
    total = np.einsum("ik,kj->ij", left, right) + start.data
    return interpreter.TensorHandle(total, start.dtype.scalar)


def _read_loop_bounds_as_items() -> None:
    """It calls int() on an array of one value, which numpy refuses from 2.4 on."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch
