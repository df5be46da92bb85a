"""Finds the matrices that a draft can borrow from its target, such as a head's embedding."""

from collections.abc import Hashable, Sequence
from typing import Protocol

from stanchion.checkpoint.matrices import Format
from stanchion.ops import Call, Embed, Linear


class MatrixSource(Protocol):
    def format(self, linear: Linear) -> Format: ...

    def origin(self, linear: Linear) -> Hashable:
        """Equal for two that load as the same matrix, whatever their models call them."""


def shared_matrices(
    draft: Sequence[Call], own: MatrixSource, target: Sequence[Call], theirs: MatrixSource
) -> dict[Linear, Linear]:
    """The target's for each of the draft's that has one. The calls are one rank's."""
    held = {theirs.origin(linear): linear for linear in _single_matrices(target)}
    found = ((linear, held.get(own.origin(linear))) for linear in _single_matrices(draft))
    return {linear: same for linear, same in found if same}


def _single_matrices(calls: Sequence[Call]) -> list[Linear]:
    """A device holds experts and heads in stacks, which it cannot lend apart."""
    ops = (call.op.table if isinstance(call.op, Embed) else call.op for call in calls)
    return [op for op in ops if isinstance(op, Linear)]
