"""The Python interface, shaped like vLLM's."""

from stanchion.llm.arguments import EngineArgs
from stanchion.llm.interface import LLM

__all__ = ["LLM", "EngineArgs"]
