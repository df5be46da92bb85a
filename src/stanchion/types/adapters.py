"""LoRA adapters: as a caller names one, and as a request carries it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

# These have factors for each expert or head. Where slots are made in advance, theirs take so much
# memory that they must be asked for.
COSTLY_TARGETS = frozenset({"experts", "kv_b_proj"})


def costly_targets(modules: Iterable[str]) -> set[str]:
    return {word for name in modules for word in name.split(".") if word in COSTLY_TARGETS}


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """An adapter for `LLM`. Its path is a PEFT folder or a Hub name."""

    lora_name: str
    lora_int_id: int  # vLLM needs it to tell adapters apart; here their digests do that
    lora_path: str
    base_model_name: str | None = None
    load_inplace: bool = False  # read the path again, although this name has been used


class Factor(NamedTuple):
    """A matrix among an adapter's weights."""

    offset: int
    kind: str  # as safetensors names it
    shape: tuple[int, ...]


class AdaptedModule(NamedTuple):
    name: str  # as the model calls it
    a: Factor
    b: Factor
    scale: float


@dataclass(frozen=True, slots=True)
class Adapter:
    """It brings its weights along, so it outlives its folder, and other nodes need no copy."""

    digest: bytes  # of its weights and scales, and not of its name
    modules: tuple[AdaptedModule, ...] = field(default=(), compare=False, repr=False)
    weights: memoryview = field(default=memoryview(b""), compare=False, repr=False)
