"""LoRA adapters in slots that never move, so that a captured graph serves whichever they hold."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from stanchion.backends.device.weights import Matrices, Weights
from stanchion.backends.slots import LEAST_RANK, modules_of, slot_rank, slotted_stacks
from stanchion.checkpoint.source import Delta
from stanchion.ops import Call, Linear

NEVER_CUT = 2**31  # a matrix with so many outputs sums its inputs in one segment


class Factors(NamedTuple):
    """Of one stack of matrices. Each slot in turn has a matrix here for each of the stack's.

    `a` stacks those of its modules. A row of `b` is zero outside its own module's columns.
    """

    a: Matrices
    b: Matrices


class Adapters:
    def __init__(
        self,
        weights: Weights,
        calls: Sequence[Call],
        slots: int,
        rank: int,
        targets: Collection[str] = (),
    ) -> None:
        self.slots, self._rank = slots, slot_rank(rank)
        self._stacks = slotted_stacks(calls, targets) if slots else []
        self.factors: dict[Linear, Factors] = {}  # those of its stack
        for stack in self._stacks:
            first, count = stack[0], slots * len(stack)
            ranks = len(modules_of(first)) * self._rank
            # How a sum is cut follows the last argument, which the slots' rank must not change.
            a = weights.zeros(count, ranks, first.inputs, whole_outputs=LEAST_RANK)
            b = weights.zeros(count, first.stored_rows, ranks, whole_outputs=NEVER_CUT)
            self.factors |= dict.fromkeys(stack, Factors(a, b))

    def load(self, slot: int, deltas: Mapping[Linear, Sequence[Delta]]) -> None:
        """An adapter that is refused leaves the slot as it was."""
        if not 0 <= slot < self.slots:
            raise ValueError(f"there is no adapter slot {slot}")
        for linear, own in deltas.items():
            if own and linear not in self.factors:
                raise ValueError(f"{linear.parts[0].name} cannot take an adapter")
            if any(len(delta.a) > self._rank for delta in own):
                raise ValueError(f"the rank on {linear.parts[0].name} is above {self._rank}")
        for stack in self._stacks:
            held = slice(slot * len(stack), (slot + 1) * len(stack))
            a, b = (matrices.values[held].zero_() for matrices in self.factors[stack[0]])
            for index, linear in enumerate(stack):
                for delta in deltas.get(linear, ()):
                    first = _module_of(linear, delta.rows.start) * self._rank
                    ranks = slice(first, first + len(delta.a))
                    a[index, ranks] = torch.tensor(delta.a)
                    b[index, delta.rows.start : delta.rows.stop, ranks] = torch.tensor(delta.b)


def _module_of(linear: Linear, row: int) -> int:
    ends = np.cumsum([len(part.rows) for part in linear.parts])
    return modules_of(linear).index(linear.parts[ends.searchsorted(row, "right")].name)
