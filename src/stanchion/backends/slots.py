"""The shapes of adapter slots that are made in advance, for a device and for its memory plan."""

from collections.abc import Collection, Sequence

from stanchion.ops import Call, Linear, costs
from stanchion.types.adapters import costly_targets
from stanchion.types.worker import WorkerConfig

LEAST_RANK = 16  # the inputs of one tensor-core product


def slot_rank(largest: int) -> int:
    """A power of two, so that a module's ranks meet the same blocks of a sum in any slot."""
    return max(LEAST_RANK, 1 << (largest - 1).bit_length())


def slotted_stacks(calls: Sequence[Call], targets: Collection[str]) -> list[tuple[Linear, ...]]:
    """`targets` are those of COSTLY_TARGETS that get slots."""
    stacks = costs.stacks(calls)
    return [stack for stack in stacks if costly_targets(modules_of(stack[0])).issubset(targets)]


def modules_of(linear: Linear) -> list[str]:
    """Those before any split, so that every rank sums in the same order."""
    return list(dict.fromkeys(part.name for part in linear.whole.parts))


def slot_values(calls: Sequence[Call], config: WorkerConfig) -> int:
    """In all the slots together."""
    per_rank = sum(
        len(stack) * len(modules_of(stack[0])) * (stack[0].inputs + stack[0].stored_rows)
        for stack in slotted_stacks(calls, config.adapter_targets)
    )
    return config.adapter_slots * slot_rank(config.max_adapter_rank) * per_rank
