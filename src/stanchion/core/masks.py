"""Shares the time that a step may spend on constraints, since they run on the event loop.

A constrained sequence gets a token only once the mask for it is made. So one whose turn does not
come stays out of the step, or has its row repeated if that ran ahead, and delays nobody else.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import attrgetter

from stanchion.core.config import SchedulerConfig
from stanchion.core.queue import by_priority, interleave
from stanchion.core.sequence import Flow, Sequence


class MaskTurns:
    def __init__(self, config: SchedulerConfig) -> None:
        self._clock, self._seconds = config.clock, config.mask_seconds
        self._at_once, self._prepare = config.masks_at_once, config.prepare_masks
        self._deadline = 0.0
        self._is_first = True
        self._turns = itertools.count(1)

    @property
    def has_time(self) -> bool:
        return self._clock() < self._deadline

    def begin_step(self) -> None:
        self._deadline, self._is_first = self._clock() + self._seconds, True

    def take(self, wanting: Iterable[Sequence]) -> Iterator[Sequence]:
        """Those whose masks to make now, while there is time. A step's first always are."""
        line = sorted(wanting, key=attrgetter("flow.last_mask", "last_mask"))
        if not line:
            return
        line = sorted(interleave(line, attrgetter("flow")), key=attrgetter("flow.client.last_mask"))
        line = sorted(interleave(line, attrgetter("flow.client")), key=by_priority)
        for together in _in_groups(line, self._at_once):
            if not (self._is_first or self.has_time):
                return
            self._is_first = False
            with suppress(Exception):  # whoever caused it raises again, alone
                self._prepare([(sequence.request, sequence.tokens) for sequence in together])
            for sequence in together:
                flow = sequence.flow
                sequence.last_mask = flow.last_mask = flow.client.last_mask = next(self._turns)
                yield sequence


def _in_groups(line: list[Sequence], most: int) -> Iterator[list[Sequence]]:
    """No two of a group are of one request, whose choices would wait for their grammar's lock."""
    group: dict[Flow, Sequence] = {}
    for sequence in line:
        if len(group) == most or sequence.flow in group:
            yield list(group.values())
            group = {}
        group[sequence.flow] = sequence
    yield list(group.values())
