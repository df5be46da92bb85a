"""Mends Triton's interpreter, which runs the kernels on a CPU for tests."""

import dataclasses
import functools
from typing import Any

import numpy as np
import triton
from triton.runtime import interpreter

from stanchion.checkpoint.matrices import LEVELS


@functools.cache
def mend() -> None:
    interpreter.InterpreterBuilder.create_dot = _dot
    interpreter.InterpreterBuilder.create_splat = _splat
    _skip_idle_work()
    if triton.__version__.startswith("3.6."):
        _read_loop_bounds_as_items()


def _dot(builder: Any, a: Any, b: Any, start: Any, *precision: Any) -> Any:
    """Its own calls BLAS, where the order of a sum depends on the row's place in its tile.

    As tensor cores do, this adds 16 products at a time, so a block's depth changes no bit.
    """
    left, right = (np.ascontiguousarray(_values(x), start.data.dtype) for x in (a, b))
    runs = left.reshape(len(left), -1, 16), right.reshape(-1, 16, right.shape[1])
    total = sum(np.einsum("isk,skj->sij", *runs), start.data)
    return interpreter.TensorHandle(total, start.dtype.scalar)


def _values(x: Any) -> Any:
    return LEVELS["fp8"][x.data] if x.dtype.is_fp8() else x.data


def _splat(builder: Any, block: Any, scalar: Any) -> Any:
    """Its own turns the result of a comparison into the type of the things compared."""
    return interpreter.TensorHandle(np.full(block.shape, scalar.data), block.scalar)


def _skip_idle_work() -> None:
    """Most of its time goes on overflow checks that it ignores, and on patching Triton again."""
    builder, patched = interpreter.interpreter_builder, set()
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def call(function: Any, *arguments: Any, **named: Any) -> Any:
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **named)

    interpreter.InterpretedFunction.__call__ = call


def _read_loop_bounds_as_items() -> None:
    """It calls int() on an array of one value, which numpy refuses from 2.4 on."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch
