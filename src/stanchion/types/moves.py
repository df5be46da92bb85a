"""What a worker does before a step's spans. Doing any of it twice does no harm."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from stanchion.types.adapters import Adapter
from stanchion.types.pictures import Picture

NO_SLOT = -1


@dataclass(frozen=True, slots=True)
class Moves:
    """A slot keeps what it was given until it is given something else.

    Steps that overlap may each fill a slot with the same thing, and only the first may touch it.
    """

    adapters: dict[int, Adapter] = field(default_factory=dict)  # by slot
    pictures: dict[int, Picture | None] = field(default_factory=dict)  # None empties the slot


NO_MOVES = Moves()


def merge_moves(parts: Iterable[Moves]) -> Moves:
    merged = Moves()
    for part in parts:
        merged.adapters.update(part.adapters)
        merged.pictures.update(part.pictures)
    return merged
