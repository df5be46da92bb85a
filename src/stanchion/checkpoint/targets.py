"""What one pair of PEFT's factors can adapt: a module, or a tensor that fuses a layer's experts."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stanchion.ops import Call, Embed, ExpertLinear, Linear, MixExperts, costs

WEIGHT = "weight"  # a plain module's one parameter
Values = NDArray[Any]


class Target(NamedTuple):
    inputs: int
    matrices: Sequence[Mapping[str, int]]  # one, or one for each expert: its modules' outputs
    is_fused: bool = False
    inputs_first: bool = False  # transformers holds each matrix as [inputs, outputs]

    @property
    def outputs(self) -> int:
        return sum(self.matrices[0].values())

    def shapes(self, rank: int, is_turned: bool) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of A and B. Turned factors give the transpose of each matrix's change."""
        read, written = (self.outputs, self.inputs) if is_turned else (self.inputs, self.outputs)
        return (rank * len(self.matrices), read), (written, rank * len(self.matrices))

    def turnings(self, peft_version: object, is_parameter: bool) -> list[bool]:
        """The likelier first. Shapes cannot tell them apart where a matrix is square.

        PEFT 0.18 took every fused tensor to have its inputs first, and 0.19.0 turned them all.
        """
        if not self.is_fused:
            return [is_parameter and self.inputs_first]  # only a module knows which way it lies
        version = re.findall(r"\d+", str(peft_version))[:3]
        is_turned = version == ["0", "19", "0"] or (
            version[:2] == ["0", "18"] and not self.inputs_first
        )
        return [is_turned, not is_turned]

    def split(
        self, a: Values, b: Values, is_turned: bool
    ) -> Iterator[tuple[Values, dict[str, Values]]]:
        """Each matrix's A, and the B of each of its modules."""
        count = len(self.matrices)
        for index, modules in enumerate(self.matrices):
            # The experts' ranks lie in blocks in A, but take turns in B.
            own_a, own_b = a.reshape(count, -1, a.shape[1])[index], b[:, index::count]
            if is_turned:
                own_a, own_b = own_b.T, own_a.T
            shares = np.split(own_b, [*itertools.accumulate(modules.values())][:-1])
            yield own_a, dict(zip(modules, shares, strict=True))


def find_targets(calls: Iterable[Call]) -> dict[str, dict[str, Target]]:
    """By module and then by parameter, which have the names and the order of transformers 5."""
    targets: dict[str, dict[str, Target]] = {}
    for call in (call for call in calls if not isinstance(call.op, Embed)):
        for linear in costs.weights([call], Linear):
            for part in linear.parts:
                whole = Target(linear.inputs, [{part.name: part.outputs}], False, part.transposed)
                targets[part.name] = {WEIGHT: whole}
        if isinstance(op := call.op, ExpertLinear | MixExperts):
            first, part = op.experts[0], op.experts[0].parts[0]
            up = "gate_up_proj" if first.gated else "up_proj"
            matrices = [{p.name: p.outputs for p in expert.parts} for expert in op.experts]
            layer = targets.setdefault(part.name.rsplit(".", 2)[0], {})
            fused = Target(first.inputs, matrices, True, part.transposed)
            layer["down_proj" if isinstance(op, MixExperts) else up] = fused
    return targets
