"""What a model is written in. Weights appear only by name, for a back end to load."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, TypeVar

# A back end's handle on activations: one row for each token of the step.
Rows = TypeVar("Rows")

# Reads its first argument, which may be None, and fills its second. See `Ops.exchange`.
Transfer = Callable[[Any, Any], None]


@dataclass(frozen=True, slots=True)
class Part:
    """Some or all of the outputs of one linear module in the checkpoint."""

    name: str
    outputs: int  # of the whole module
    rows: range


@dataclass(frozen=True, slots=True)
class Linear:
    """Modules that read the same input, with their outputs side by side.

    A gated one has two parts of one width, and gives silu(first) * second.
    """

    parts: tuple[Part, ...]
    inputs: int
    bias: bool = False
    gated: bool = False
    min_bits: int = 4  # quantising at load goes no lower

    @classmethod
    def of(
        cls,
        modules: dict[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        min_bits: int = 4,
    ) -> Self:
        """From each module's name and output width."""
        parts = tuple(Part(name, width, range(width)) for name, width in modules.items())
        return cls(parts, inputs, bias, gated, min_bits)

    @property
    def stored_rows(self) -> int:
        return sum(len(part.rows) for part in self.parts)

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
    """Turns pair t by position * frequencies[t].

    Pair t is dimensions t and t + len(frequencies), or 2t and 2t + 1 if interleaved.
    """

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    interleaved: bool = False

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True, slots=True)
class DualChunk:
    """Keys are rotated at position % length. With r the same for a query, it is rotated at r for
    keys in its own chunk, at min(r + length, farthest) for those in the chunk before, and at
    min(2 * length - 1, farthest) for the rest.
    """

    length: int
    farthest: int
    trained: int  # past this many tokens, scores are sharpened; 0 never does


@dataclass(frozen=True, slots=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope
    query_norm: Norm | None = None  # of each head, before it is rotated
    key_norm: Norm | None = None
    window: int | None = None  # keys that a query sees, its own included
    dual_chunk: DualChunk | None = None


@dataclass(frozen=True, slots=True)
class LatentAttention:
    """Every head's keys and values are linear in one cached latent, so only that is attended."""

    heads: int
    plain_size: int  # of a query head's part that is not rotated
    value_size: int
    scale: float
    rope: Rope
    latent_norm: Norm
    expand: Linear  # for each head: plain_size rows that give its key, then value_size rows

    @property
    def latent_size(self) -> int:
        return self.latent_norm.width


@dataclass(frozen=True, slots=True)
class Router:
    """Chooses experts by score plus bias, from the best groups. Ties go to the lower index.

    A chosen expert's weight is its score alone, normalised if asked, times `scale`.
    """

    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    bias: str | None = None  # a tensor's name
    groups: int = 1
    chosen_groups: int = 1
    group_top: int = 1  # a group's score is the sum of this many of its best
    normalise: bool = False
    scale: float = 1.0


class Ops(Protocol[Rows]):
    def embed(self, table: Linear) -> Rows:
        """The table's row for each token, or zeros if its one part's `rows` lack the token."""

    def norm(self, x: Rows, norm: Norm) -> Rows: ...

    def linear(self, x: Rows, linear: Linear, residual: Rows | None = None) -> Rows: ...

    def attend(self, qkv: Rows, attention: Attention) -> Rows:
        """Causal attention. Each call in a forward pass has a cache of its own."""

    def attend_latent(self, queries: Rows, latent: Rows, attention: LatentAttention) -> Rows:
        """As `attend`. Each query head, and the latent, ends with the part to rotate."""

    def route(self, logits: Rows, router: Router) -> Rows:
        """The chosen experts' indexes, ascending, and then their weights."""

    def expert_linear(self, x: Rows, routes: Rows, experts: tuple[Linear, ...]) -> Rows:
        """The outputs of each row's chosen experts, side by side."""

    def mix_experts(
        self, hidden: Rows, routes: Rows, experts: tuple[Linear, ...], residual: Rows
    ) -> Rows:
        """Each chosen expert's output for its own slice of `hidden`, weighted and summed."""

    def exchange(self, transfer: Transfer, x: Rows | None, width: int) -> Rows:
        """Calls `transfer(x, out)` at this point of every pass, even if `out` goes unused.

        This is all that a back end does for a split model: gathers, and a stage's input and
        output, are transfers. Models never call it.

        Both are contiguous numpy arrays or torch tensors on `Backend.device`, with a row for each
        of the pass's. Padding rows may follow, if every rank pads alike. `out` is float32 whatever
        x is, and `width` wide, which may be 0; any op may read it. A transfer only queues work on
        the current stream, so a graph may capture it.
        """


class Model(Protocol):
    vocab_size: int
    hidden_size: int
    layer_count: int
    max_length: int

    def embed(self, ops: Ops[Rows]) -> Rows: ...

    def block(self, ops: Ops[Rows], index: int, x: Rows) -> Rows: ...

    def logits(self, ops: Ops[Rows], x: Rows) -> Rows:
        """The head, which only scored rows go through. It may use any op but attention."""

    def ignores(self, tensor: str) -> bool:
        """Whether a checkpoint may hold this tensor although the model does not read it."""


def hidden_states(model: Model, ops: Ops[Rows]) -> Rows:
    """The forward pass up to the head."""
    x = model.embed(ops)
    for index in range(model.layer_count):
        x = model.block(ops, index, x)
    return x
