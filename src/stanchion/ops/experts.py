"""Mixtures of experts: choosing them, running them, and summing what they give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stanchion.ops.linear import Linear
from stanchion.ops.rows import Vector
from stanchion.ops.trace import Op, Weight


@dataclass(frozen=True, slots=True)
class Router(Op):
    """Chooses experts by score plus bias, from the best groups: (logits). Ties go to the lower.

    It gives routes: the chosen experts' indexes, ascending, and then their weights. A weight is the
    expert's score alone, normalised if asked, times `scale` and its entry of `expert_scales`.
    """

    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    bias: Vector | None = None
    groups: int = 1
    chosen_groups: int = 1
    group_top: int = 1  # a group's score is the sum of this many of its best
    normalise: bool = False
    scale: float = 1.0
    expert_scales: Vector | None = None

    def output_width(self, inputs: Sequence[int]) -> int:
        assert inputs == [self.experts]
        return 2 * self.chosen

    @property
    def weights(self) -> Sequence[Weight | None]:
        return self.bias, self.expert_scales


# Compared by identity: hashing hundreds of experts would outlast their kernel.
@dataclass(frozen=True, slots=True, eq=False)
class Routed(Op):
    experts: tuple[Linear, ...]  # of one shape
    chosen: int

    @property
    def weights(self) -> Sequence[Weight]:
        return self.experts

    @property
    def flops(self) -> int:
        return self.chosen * self.experts[0].flops


class ExpertLinear(Routed):
    """The outputs of each row's chosen experts, side by side: (x, routes)."""

    def output_width(self, inputs: Sequence[int]) -> int:
        assert inputs == [self.experts[0].inputs, 2 * self.chosen]
        return self.chosen * self.experts[0].outputs


class MixExperts(Routed):
    """Each chosen expert's output for its own slice of x, weighted and summed in their order.

    It takes (x, routes, residual=None).
    """

    def output_width(self, inputs: Sequence[int]) -> int:
        first = self.experts[0]
        assert inputs[:2] == [self.chosen * first.inputs, 2 * self.chosen]
        assert inputs[2:] in ([], [first.outputs])
        return first.outputs
