"""Decides the number formats of activations and of the cache."""

import platform
from dataclasses import replace

from stanchion.checkpoint.config import stored_type
from stanchion.types.config import DTYPES, FloatType
from stanchion.types.errors import StartupError
from stanchion.types.worker import WorkerConfig


def product_dtype(asked: str) -> str:
    """Decided once for a whole deployment. Arm has no instruction for pairs of int16 products."""
    if asked != "auto":
        return asked
    return "int16" if platform.machine() in ("x86_64", "AMD64") else "float32"


def settle(config: WorkerConfig, backend: str, device: str) -> WorkerConfig:
    """The config for the back end and the device that were chosen, with no "auto" left in it."""
    dtype = _automatic(config, backend, device) if config.dtype == "auto" else DTYPES[config.dtype]
    check_dtype(config.dtype, config.model.overflows_float16)
    if backend != "native" or dtype == "float32":
        config = replace(config, product_dtype="float32")
    cache: str = "int16" if config.product_dtype == "int16" else dtype
    cache = "fp8" if config.kv_cache_dtype.startswith("fp8") else cache
    return replace(config, backend=backend, device=device, dtype=dtype, kv_cache_dtype=cache)


def check_dtype(asked: str, overflows_float16: bool) -> None:
    if overflows_float16 and DTYPES.get(asked) == "float16":
        raise StartupError(f"this model overflows --dtype {asked}; use bfloat16 or float32")


def _automatic(config: WorkerConfig, backend: str, device: str) -> FloatType:
    if backend != "native" and device == "cpu":
        return "float32"  # few CPUs multiply 16-bit floats quickly
    if config.model.overflows_float16:
        return "bfloat16"
    # The native kernels keep only caches and adapters in this type, and float16 is more precise.
    is_float16 = backend == "native" or stored_type(config.model.config) == "float16"
    return "float16" if is_float16 else "bfloat16"
