"""Stanchion: an LLM inference and serving engine.

The names in `__all__` are the public interface. Every submodule is internal and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from stanchion.types.adapters import LoRARequest
from stanchion.types.outputs import CompletionOutput, RequestOutput
from stanchion.types.pooling import PoolingParams
from stanchion.types.prompts import TextPrompt, TokensPrompt
from stanchion.types.sampling import SamplingParams
from stanchion.types.structured import StructuredOutputsParams

if TYPE_CHECKING:
    from stanchion.llm import LLM, EngineArgs

    __version__: str

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineArgs",
    "LoRARequest",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]


def __getattr__(name: str) -> Any:
    # On demand, so that a worker does not import the engine, the tokenizer and the templates.
    if name in ("LLM", "EngineArgs"):
        return getattr(importlib.import_module("stanchion.llm"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("stanchion")
    raise AttributeError(f"module 'stanchion' has no attribute {name!r}")
