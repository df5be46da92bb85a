"""What the clock shows about guesses at each load: whether they pay, and the price of one more.

The policy's costs are estimates, and a core's memory bandwidth varies tenfold between machines.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

GUESSING_LAPS, PLAIN_LAPS = 16, 6
VERDICT_LAPS = 512  # of the same load, before it is tried again
TOLERANCE = 1.05
STALL = 2  # times the median lap
PRICE_MEMORY = 64  # laps
LONGEST_LAP = 4  # times the mean, so that a stall moves a price little
ESTIMATE_WEIGHT = 4  # in laps that are one guess from the mean


@dataclass(slots=True)
class Lap:
    """Whole steps, with a span of each stream. A pipeline shares those out among several steps."""

    began: float
    seconds: float = 0.0
    spans: int = 0
    tokens: int = 0
    guessed: int = 0
    verified: int = 0
    is_void: bool = False  # it has other work too


def pace(laps: list[Lap]) -> float:
    """In seconds a token. A lap in which the machine stalled is left out."""
    longest = STALL * statistics.median(lap.seconds for lap in laps)
    usual = [lap for lap in laps if lap.seconds <= longest]
    return sum(lap.seconds for lap in usual) / sum(lap.tokens for lap in usual)


class Trial:
    """Times laps with guesses and then without, and stops guesses that lose."""

    def __init__(self) -> None:
        self._guessing, self._plain = list[Lap](), list[Lap]()
        self.may_guess, self.laps_left = True, VERDICT_LAPS

    def add(self, lap: Lap) -> None:
        if len(self._guessing) < GUESSING_LAPS:
            if lap.guessed:
                self._guessing.append(lap)
                self.may_guess = len(self._guessing) < GUESSING_LAPS
        elif len(self._plain) < PLAIN_LAPS:
            if not lap.verified:
                self._plain.append(lap)
            if len(self._plain) == PLAIN_LAPS:
                self.may_guess = pace(self._guessing) <= TOLERANCE * pace(self._plain)
        else:
            self.laps_left -= 1


class GuessPrice:
    """The slope of a line through recent laps' times, against their guesses.

    A guess is made in one lap and verified in the next, so it counts for a half in each.
    """

    def __init__(self) -> None:
        self._laps = 0
        self._guesses = self._seconds = self._tokens = 0.0  # the means
        self._variance = self._covariance = 0.0

    def add(self, lap: Lap) -> None:
        seconds = min(lap.seconds, LONGEST_LAP * self._seconds or lap.seconds)
        extra_guesses = (lap.guessed + lap.verified) / 2 - self._guesses
        extra_seconds = seconds - self._seconds
        self._laps = min(self._laps + 1, PRICE_MEMORY)
        share = 1 / self._laps
        self._guesses += share * extra_guesses
        self._seconds += share * extra_seconds
        self._tokens += share * (lap.tokens - self._tokens)
        self._variance = (1 - share) * (self._variance + share * extra_guesses**2)
        self._covariance = (1 - share) * (self._covariance + share * extra_guesses * extra_seconds)

    def in_tokens(self, estimate: float) -> float:
        """How many take as long as a guess. The estimate holds while laps are few, or all alike."""
        if not self._seconds:
            return estimate
        evidence = self._laps * self._covariance * self._tokens / self._seconds
        weight = self._laps * self._variance
        return max(0, evidence + ESTIMATE_WEIGHT * estimate) / (weight + ESTIMATE_WEIGHT)


class DraftTimer:
    """A load is a count of running streams."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._trials = defaultdict[int, Trial](Trial)  # by load
        self._prices = defaultdict[int, GuessPrice](GuessPrice)
        self._streams, self._lap = 0, Lap(0.0)

    @property
    def may_guess(self) -> bool:
        return self._trials[self._streams].may_guess

    @property
    def price(self) -> GuessPrice:
        return self._prices[self._streams]

    def void_lap(self) -> None:
        self._lap.is_void = True

    def note(self, tokens: int, guessed: int, verified: int) -> None:
        """For each stream's span that is committed."""
        lap = self._lap
        lap.spans += 1
        lap.tokens += tokens
        lap.guessed += guessed
        lap.verified += verified

    def end_step(self, streams: int) -> None:
        lap = self._lap
        counts = streams == self._streams and not lap.is_void
        if counts and lap.spans < streams:
            return
        self._streams, self._lap = streams, Lap(self._clock())
        if counts:
            lap.seconds = self._lap.began - lap.began
            self._learn(lap)

    def _learn(self, lap: Lap) -> None:
        if lap.guessed:
            self.price.add(lap)
        if self._streams > 1:  # one is bound by memory on any machine
            (trial := self._trials[self._streams]).add(lap)
            if not trial.laps_left:
                del self._trials[self._streams]
