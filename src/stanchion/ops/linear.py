"""Matrix products and table look-ups. Weights appear only by name, for a back end to load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from stanchion.ops.ranges import pick
from stanchion.ops.trace import Op, Value, Weight


@dataclass(frozen=True, slots=True)
class Activation:
    """`gelu` is the tanh form and `gelu_erf` the exact one. `relu2` is max(x, 0)².

    `softcap` is limit * tanh(x / limit), and so with a limit of 1 it is tanh.
    `clamped_swiglu` is for gated linears alone. With the gate g capped at the limit and the other
    half u clamped to plus or minus the limit, it gives g * sigmoid(1.702 * g) * (u + 1).
    """

    kind: Literal["silu", "gelu", "gelu_erf", "relu2", "sigmoid", "softcap", "clamped_swiglu"]
    limit: float = 0.0


SILU, GELU = Activation("silu"), Activation("gelu")
RELU2, SIGMOID = Activation("relu2"), Activation("sigmoid")
GELU_ERF, TANH = Activation("gelu_erf"), Activation("softcap", 1.0)


@dataclass(frozen=True, slots=True)
class Part:
    """Some or all of the outputs of one linear module in the checkpoint."""

    name: str
    outputs: int  # of the whole module
    rows: range  # its step is 2 where a module interleaves two projections
    transposed: bool = False  # as floats, it is stored as [inputs, outputs]


@dataclass(frozen=True, slots=True)
class Linear(Op, Weight):
    """Modules that read the same input, with their outputs side by side: (x, residual=None).

    The bias comes first, then the activation, then the residual. A gated one gives the activation
    of the first half of its rows, times the second half.
    """

    parts: tuple[Part, ...]
    inputs: int
    bias: bool = False
    activation: Activation | None = None
    gated: bool = False
    min_bits: int = 4  # quantising at load goes no lower
    replicated: bool = False  # so narrow that it costs less on every rank than to gather
    selected_from: "Linear | None" = None
    transpose_of: "Linear | None" = None

    @classmethod
    def of(cls, modules: Mapping[str, int], inputs: int, **options: Any) -> Self:
        """From each module's name and output width."""
        parts = tuple(Part(name, width, range(width)) for name, width in modules.items())
        return cls(parts, inputs, **options)

    @property
    def stored_rows(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def outputs(self) -> int:
        return self.stored_rows // 2 if self.gated else self.stored_rows

    @property
    def whole(self) -> "Linear":
        """Before any split over ranks. What bears on the bits must be chosen from this."""
        return self.selected_from or self

    def rearranged(self, *outputs: range) -> Self:
        """These outputs alone, in this order: a model's way to take a fused module apart."""
        rows = list(outputs)
        if self.gated:
            rows += [range(run.start + self.outputs, run.stop + self.outputs) for run in outputs]
        taken = pick([part.rows for part in self.parts], rows)
        return replace(self, parts=tuple(replace(self.parts[i], rows=run) for i, run in taken))

    def narrowed(self, *outputs: range) -> Self:
        """One rank's outputs."""
        return replace(self.rearranged(*outputs), selected_from=self.whole)

    def transpose(self) -> "Linear":
        """From its outputs to its inputs. No checkpoint holds this matrix."""
        return Linear.of({self.parts[0].name: self.inputs}, self.stored_rows, transpose_of=self)

    def output_width(self, inputs: Sequence[int]) -> int:
        assert inputs in ([self.inputs], [self.inputs, self.outputs])
        return self.outputs

    @property
    def weights(self) -> Sequence[Weight]:
        return (self,)

    @property
    def flops(self) -> int:
        return 2 * self.inputs * self.stored_rows


def project(
    x: Value, module: str, outputs: int, residual: Value | None = None, **options: Any
) -> Value:
    """Calls a Linear of one whole module."""
    return Linear.of({module: outputs}, x.width, **options)(x, residual)


@dataclass(frozen=True, slots=True)
class Embed(Op):
    """The table's row for each token, or zeros if its one part's `rows` lack it: (tokens)."""

    table: Linear
    by_position: bool = False  # the row for the token's coordinate on `axis`, and not for its id
    axis: int = 0

    def output_width(self, inputs: Sequence[int]) -> int:
        return self.table.inputs

    @property
    def weights(self) -> Sequence[Weight]:
        return (self.table,)
