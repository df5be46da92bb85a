"""Reaches whichever checkout of Stanchion is first on the path, and takes its GPU's place."""

import os
import sys
from importlib import import_module
from typing import Any


def use_the_path() -> None:
    """An editable install has a finder of its own, which would come before it."""
    sys.meta_path[:] = [each for each in sys.meta_path if "stanchion" not in each.__module__]


def find(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(import_module(f"stanchion.{module}"), attribute)


def stand_in_for_a_gpu(package: str, graph_sizes: list[int]) -> None:
    """A kernel's launch or a graph's replay becomes one of PyTorch's smallest operations."""
    os.environ["TRITON_INTERPRET"] = "1"
    launch = import_module("torch").zeros(1).neg_
    import_module("triton.runtime.interpreter").InterpretedFunction.run = lambda *_, **__: launch()
    processor = find(f"{package}.accelerator.Processor")
    processor.max_rows, processor.capture = 2048, lambda *_: launch
    backend: Any = import_module(f"stanchion.{package}.backend")
    backend.TensorBackend._graph_sizes, backend.check_bits = lambda _: graph_sizes, lambda *_: None
