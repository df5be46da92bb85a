"""Shares the room for encoded pictures. A sequence holds one only while it computes its rows."""

from stanchion.core.sequence import Sequence, Work
from stanchion.core.slots import SlotPool
from stanchion.types.pictures import Picture

# Every stream waits while a step encodes. Beyond its first picture, it keeps to this area in all.
STEP_PIXELS = 512 * 512


class PictureSlots:
    def __init__(self, tokens: int) -> None:
        self.pool = SlotPool(tokens)
        self.begin_step()

    def begin_step(self) -> None:
        self._is_awaited, self._step_pixels = False, 0

    def reach(self, sequence: Sequence, end: int) -> int:
        """How far towards `end` there is room for its pictures, in the pool and in the step.

        Once a prompt is short of room, those after it in the step get none, or a large picture
        could wait for ever behind small ones.
        """
        pool, start, wanted = self.pool, sequence.scheduled, dict[bytes, int]()
        pixels = self._step_pixels
        for placement in sequence.pictures_in(start, end):
            if placement.position in sequence.picture_slots:
                continue
            picture, name = placement.picture, _name(sequence, placement.picture)
            if name not in pool.held and name not in wanted:
                wanted[name] = picture.tokens
                pixels += picture.height * picture.width
            # What cannot be cut any smaller may overrun a pool or a step that it has to itself.
            before = max(start, sequence.cut_before(placement.position))
            is_least = before == start or len(wanted) == 1
            fits = pool.has_room(sum(wanted.values())) or (is_least and not pool.held)
            if self._is_awaited or not fits:
                self._is_awaited = True
                return before
            if wanted and pixels > STEP_PIXELS and (self._step_pixels or not is_least):
                return before
        return end

    def hold(self, sequence: Sequence, end: int) -> None:
        for placement in sequence.pictures_in(sequence.scheduled, end):
            if placement.position not in sequence.picture_slots:
                picture, name = placement.picture, _name(sequence, placement.picture)
                if name not in self.pool.held:
                    self._step_pixels += picture.height * picture.width
                sequence.picture_slots[placement.position] = self.pool.hold(name, picture.tokens)

    def moves(self, sequence: Sequence, end: int) -> dict[int, Picture | None]:
        fills = {
            slot.number: placement.picture
            for placement in sequence.pictures_in(sequence.scheduled, end)
            if not (slot := sequence.picture_slots[placement.position]).is_filled
        }
        return {**dict.fromkeys(self.pool.to_empty), **fills} if fills else {}

    def commit(self, work: Work) -> None:
        slots = work.sequence.picture_slots
        self.pool.to_empty -= {n for n, picture in work.moves.pictures.items() if not picture}
        for position, _ in work.span.inserts:
            slots[position].is_filled = True
            if position + slots[position].size <= work.span.end:
                self.pool.release(slots.pop(position))

    def release(self, sequence: Sequence) -> None:
        while sequence.picture_slots:
            self.pool.release(sequence.picture_slots.popitem()[1])


def _name(sequence: Sequence, picture: Picture) -> bytes:
    """With the salt, or a quick answer would tell one tenant what another had sent."""
    return picture.digest + sequence.request.salt
