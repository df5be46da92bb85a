"""A pool of the places where a worker keeps adapters, or pictures' rows, keyed by digest."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Slot:
    number: int
    digest: bytes
    size: int
    holders: int = 0
    # Until a step that fills it is committed, all work that uses it carries the move to fill it.
    # So any part of a step can run without the rest.
    is_filled: bool = False


class SlotPool:
    """A slot that nobody holds keeps its contents until its room is needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.held: dict[bytes, Slot] = {}  # longest held first
        self.to_empty: set[int] = set()  # evicted, and the worker may not know yet
        self._idle: OrderedDict[bytes, Slot] = OrderedDict()  # oldest first
        self._held_size = self._idle_size = 0
        self._numbers = itertools.count()

    def has_room(self, size: int) -> bool:
        return self._held_size + size <= self.capacity

    def hold(self, digest: bytes, size: int) -> Slot:
        if digest not in self.held:
            if slot := self._idle.pop(digest, None):
                self._idle_size -= size
            self.held[digest] = slot or Slot(self._make_room(size), digest, size)
            self._held_size += size
        self.held[digest].holders += 1
        return self.held[digest]

    def _make_room(self, size: int) -> int:
        """Returns a slot's number. Where sizes are equal, numbers stay below the count of slots."""
        while self._idle and not self.has_room(self._idle_size + size):
            _, oldest = self._idle.popitem(last=False)
            self._idle_size -= oldest.size
            if oldest.size == size and self.has_room(self._idle_size + size):
                return oldest.number
            # Its number is never used again, or a repeat of the emptying could undo a filling.
            self.to_empty.add(oldest.number)
        return next(self._numbers)

    def release(self, slot: Slot) -> None:
        slot.holders -= 1
        if not slot.holders:
            self._idle[slot.digest] = self.held.pop(slot.digest)
            self._held_size -= slot.size
            self._idle_size += slot.size

    def forget(self) -> None:
        """The worker is gone, and what the slots held with it."""
        self.to_empty.clear()
        for slot in (*self.held.values(), *self._idle.values()):
            slot.is_filled = False
