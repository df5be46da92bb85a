"""What a model is written in. Weights appear only by name, for a back end to load."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

# A back end's handle on activations: one row for each token of the step.
Rows = TypeVar("Rows")


@dataclass(frozen=True, slots=True)
class Linear:
    """Checkpoint modules that read the same input, with their outputs side by side.

    A gated one has two parts of one width, and gives silu(first) * second.
    """

    parts: tuple[tuple[str, int], ...]  # each module's name and output width
    inputs: int
    bias: bool = False
    gated: bool = False

    @property
    def stored_rows(self) -> int:
        return sum(width for _, width in self.parts)

    @property
    def outputs(self) -> int:
        return self.stored_rows // 2 if self.gated else self.stored_rows


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS normalisation with a learned weight."""

    name: str
    width: int
    epsilon: float


@dataclass(frozen=True, slots=True)
class Rope:
    """Turns dimensions t and t + len(frequencies) by position * frequencies[t]."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0


@dataclass(frozen=True, slots=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope


class Ops(Protocol[Rows]):
    def embed(self, table: Linear) -> Rows:
        """The table's row for each token."""

    def norm(self, x: Rows, norm: Norm) -> Rows: ...

    def linear(self, x: Rows, linear: Linear, residual: Rows | None = None) -> Rows: ...

    def attend(self, qkv: Rows, attention: Attention) -> Rows:
        """Causal attention. Each call in a forward pass has a cache of its own."""


class Model(Protocol):
    vocab_size: int
    hidden_size: int
    layer_count: int
    max_length: int

    def embed(self, ops: Ops[Rows]) -> Rows: ...

    def block(self, ops: Ops[Rows], index: int, x: Rows) -> Rows: ...

    def logits(self, ops: Ops[Rows], x: Rows) -> Rows: ...

    def ignores(self, tensor: str) -> bool:
        """Whether a checkpoint may hold this tensor although the model does not read it."""


def hidden_states(model: Model, ops: Ops[Rows]) -> Rows:
    """The forward pass up to the head, which only scored rows go through."""
    x = model.embed(ops)
    for index in range(model.layer_count):
        x = model.block(ops, index, x)
    return x
