"""Shares the adapter slots. A sequence holds its adapter's for as long as it holds pages.

Adapters that find no slot form a line. For each of them, one of the slots that have been held
longest takes no newcomer, so it drains however busy its adapter is. A slot whose holders are all
less urgent than the first in line is taken from them.
"""

import itertools

from stanchion.core.queue import by_priority, in_turns
from stanchion.core.sequence import Sequence, Work
from stanchion.core.slots import Slot, SlotPool
from stanchion.types.adapters import Adapter


class AdapterSlots:
    def __init__(self, count: int, seats: int) -> None:
        self.pool = SlotPool(count)
        self._seats = seats
        self._line: dict[tuple[int, bytes], dict[Sequence, None]] = {}  # by priority and digest
        self._holders: dict[Slot, dict[Sequence, None]] = {}

    def admits(self, sequence: Sequence) -> bool:
        adapter = sequence.request.adapter
        return not adapter or bool(sequence.adapter_slot) or self._is_open(*_place(sequence))

    def _is_open(self, priority: int, digest: bytes) -> bool:
        held = self.pool.held
        if digest not in held:
            return self.pool.has_room(1)
        wanted = {other for rank, other in self._line if rank <= priority and other not in held}
        return digest not in itertools.islice(held, len(wanted))

    def line_up(self, sequence: Sequence) -> None:
        self._line.setdefault(_place(sequence), {})[sequence] = None

    def leave_line(self, sequence: Sequence) -> None:
        if sequence.request.adapter and (place := _place(sequence)) in self._line:
            self._line[place].pop(sequence, None)
            if not self._line[place]:
                del self._line[place]

    @property
    def can_call(self) -> bool:
        return any(self._is_open(*place) for place in self._line)

    def outranked(self) -> list[Sequence]:
        """The holders of a slot that the first in line has a right to, if it must take one."""
        wanting = [priority for priority, digest in self._line if digest not in self.pool.held]
        if not wanting or self.pool.has_room(1):
            return []
        first = min(wanting)
        lesser = (
            own for own in self._holders.values() if all(s.flow.priority > first for s in own)
        )
        return list(
            max(lesser, key=lambda own: (min(map(by_priority, own)), -len(own)), default=())
        )

    def call_next(self) -> list[Sequence]:
        """Those whose turn has come. A turn is sure to serve as many as there are seats."""
        called: list[Sequence] = []
        for place in sorted(self._line, key=lambda place: place[0]):
            if self._is_open(*place):
                sequences = in_turns(self._line.pop(place))
                for sequence in sequences[: self._seats]:
                    self.hold(sequence)
                called += sequences
        return called

    def hold(self, sequence: Sequence) -> None:
        if (adapter := sequence.request.adapter) and not sequence.adapter_slot:
            sequence.adapter_slot = self.pool.hold(adapter.digest, 1)
            self._holders.setdefault(sequence.adapter_slot, {})[sequence] = None

    def moves(self, sequence: Sequence) -> dict[int, Adapter]:
        slot, adapter = sequence.adapter_slot, sequence.request.adapter
        return {slot.number: adapter} if slot and adapter and not slot.is_filled else {}

    def commit(self, work: Work) -> None:
        if slot := work.sequence.adapter_slot:
            slot.is_filled = True

    def release(self, sequence: Sequence) -> None:
        if slot := sequence.adapter_slot:
            self.pool.release(slot)
            sequence.adapter_slot = None
            del self._holders[slot][sequence]
            if not slot.holders:
                del self._holders[slot]


def _place(sequence: Sequence) -> tuple[int, bytes]:
    assert sequence.request.adapter
    return sequence.flow.priority, sequence.request.adapter.digest
