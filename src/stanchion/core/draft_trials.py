"""Times each load with guesses and then without, and stops guesses that lose.

The policy's costs are estimates, and a core's memory bandwidth varies tenfold between machines.
One stream is bound by memory on all of them, but a few may already be bound by arithmetic.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

GUESSING_LAPS, PLAIN_LAPS = 16, 6
VERDICT_LAPS = 512  # of the same load, before it is tried again
TOLERANCE = 1.05


@dataclass(slots=True)
class Lap:
    """One span of each stream."""

    began: float
    spans: int = 0
    tokens: int = 0
    has_guessed: bool = False
    has_verified: bool = False


@dataclass(slots=True)
class Tally:
    laps_left: int
    seconds: float = 0.0
    tokens: int = 0

    def add(self, seconds: float, tokens: int) -> None:
        self.laps_left -= 1
        self.seconds += seconds
        self.tokens += tokens

    @property
    def pace(self) -> float:
        return self.seconds / self.tokens


@dataclass(slots=True)
class Trial:
    guessing: Tally = field(default_factory=lambda: Tally(GUESSING_LAPS))
    plain: Tally = field(default_factory=lambda: Tally(PLAIN_LAPS))
    laps_left: int = VERDICT_LAPS

    @property
    def may_guess(self) -> bool:
        if self.guessing.laps_left:
            return True
        return not self.plain.laps_left and self.guessing.pace <= TOLERANCE * self.plain.pace

    def add(self, done: Lap, seconds: float) -> None:
        """While a draft catches up, or its last guesses are verified, a lap is of neither kind."""
        if self.guessing.laps_left:
            if done.has_guessed and done.has_verified:
                self.guessing.add(seconds, done.tokens)
        elif self.plain.laps_left:
            if not done.has_guessed and not done.has_verified:
                self.plain.add(seconds, done.tokens)
        else:
            self.laps_left -= 1


class DraftTrials:
    """A load is a count of running streams. A prompt or a change of load voids only a lap."""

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
        if streams != self._streams or streams < 2:
            self.interrupt(streams)
            return
        current = self._lap
        current.spans += 1
        current.tokens += tokens
        current.has_guessed |= has_guessed
        current.has_verified |= has_verified
        if current.spans == streams:
            self._lap, trial = Lap(self._clock()), self._trials[streams]
            trial.add(current, self._lap.began - current.began)
            if not trial.laps_left:
                del self._trials[streams]
