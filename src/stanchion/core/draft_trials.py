"""Times each load with guesses and then without, and stops guesses that lose.

The policy's costs are estimates, and a core's memory bandwidth varies tenfold between machines.
One stream is bound by memory on all of them, but a few may already be bound by arithmetic.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

GUESSING_LAPS, PLAIN_LAPS = 16, 6
VERDICT_LAPS = 512  # of the same load, before it is tried again
TOLERANCE = 1.05
STALL = 2  # times the median lap


@dataclass(slots=True)
class Lap:
    """One span of each stream."""

    began: float
    seconds: float = 0.0
    spans: int = 0
    tokens: int = 0
    has_guessed: bool = False
    has_verified: bool = False


def pace(laps: list[Lap]) -> float:
    """In seconds a token. A lap can stall, or end in a step whose prompt is not yet committed."""
    longest = STALL * statistics.median(lap.seconds for lap in laps)
    usual = [lap for lap in laps if lap.seconds <= longest]
    return sum(lap.seconds for lap in usual) / sum(lap.tokens for lap in usual)


class Trial:
    def __init__(self) -> None:
        self._guessing, self._plain = list[Lap](), list[Lap]()
        self.may_guess, self.laps_left = True, VERDICT_LAPS

    def add(self, lap: Lap) -> None:
        if len(self._guessing) < GUESSING_LAPS:
            if lap.has_guessed:
                self._guessing.append(lap)
                self.may_guess = len(self._guessing) < GUESSING_LAPS
        elif len(self._plain) < PLAIN_LAPS:
            if not lap.has_verified:
                self._plain.append(lap)
            if len(self._plain) == PLAIN_LAPS:
                self.may_guess = pace(self._guessing) <= TOLERANCE * pace(self._plain)
        else:
            self.laps_left -= 1


class DraftTrials:
    """A load is a count of running streams. An interruption voids only a lap."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._trials = defaultdict[int, Trial](Trial)  # by load
        self._streams, self._lap = 0, Lap(0.0)

    @property
    def may_guess(self) -> bool:
        return self._trials[self._streams].may_guess

    def interrupt(self, streams: int) -> None:
        self._streams, self._lap = streams, Lap(self._clock())

    def note(self, streams: int, tokens: int, has_guessed: bool, has_verified: bool) -> None:
        """For each stream's span that is committed."""
        is_catching_up = has_guessed and not has_verified
        if streams != self._streams or streams < 2 or is_catching_up:
            self.interrupt(streams)
            return
        current = self._lap
        current.spans += 1
        current.tokens += tokens
        current.has_guessed |= has_guessed
        current.has_verified |= has_verified
        if current.spans == streams:
            self._lap, trial = Lap(self._clock()), self._trials[streams]
            current.seconds = self._lap.began - current.began
            trial.add(current)
            if not trial.laps_left:
                del self._trials[streams]
