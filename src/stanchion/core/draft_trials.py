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
    """Whole steps, with a span of each stream. A pipeline shares those out among several steps."""

    began: float
    seconds: float = 0.0
    spans: int = 0
    tokens: int = 0
    has_guessed: bool = False
    has_verified: bool = False
    is_void: bool = False  # it has other work too


def pace(laps: list[Lap]) -> float:
    """In seconds a token. A lap in which the machine stalled is left out."""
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
    """A load is a count of running streams. Each has its own trial."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._trials = defaultdict[int, Trial](Trial)  # by load
        self._streams, self._lap = 0, Lap(0.0)

    @property
    def may_guess(self) -> bool:
        return self._trials[self._streams].may_guess

    def void_lap(self) -> None:
        self._lap.is_void = True

    def note(self, tokens: int, has_guessed: bool, has_verified: bool) -> None:
        """For each stream's span that is committed."""
        lap = self._lap
        lap.spans += 1
        lap.tokens += tokens
        lap.has_guessed |= has_guessed
        lap.has_verified |= has_verified
        lap.is_void |= has_guessed and not has_verified  # its draft may have had to catch up

    def end_step(self, streams: int) -> None:
        lap = self._lap
        counts = streams == self._streams and streams > 1 and not lap.is_void
        if counts and lap.spans < streams:
            return
        self._streams, self._lap = streams, Lap(self._clock())
        if counts:
            lap.seconds = self._lap.began - lap.began
            (trial := self._trials[streams]).add(lap)
            if not trial.laps_left:
                del self._trials[streams]
