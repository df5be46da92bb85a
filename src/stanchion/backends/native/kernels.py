"""Picks the build of the kernels for this processor."""

import functools
import importlib
import os
from types import ModuleType
from typing import Any

from stanchion.types.errors import StartupError


def instruction_sets() -> list[str]:
    """The builds that this processor can run, best first."""
    names: list[str] = _import("portable").instruction_sets()
    return names


def chosen_instruction_set() -> str:
    available = instruction_sets()
    name = os.environ.get("STANCHION_CPU_ISA") or available[0]
    if name not in available:
        raise StartupError(f"STANCHION_CPU_ISA is {name}; this CPU runs {', '.join(available)}")
    return name


def load_kernels() -> ModuleType:
    return _import(chosen_instruction_set())


@functools.cache
def thread_pool(kernels: ModuleType, threads: int) -> Any:
    """A worker's back ends share one, or each one's idle threads would spin against the next's."""
    return kernels.Pool(threads)


def _import(name: str) -> ModuleType:
    return importlib.import_module(f"stanchion.backends.native._{name}")
