"""What the clock shows about guesses at each load: whether they pay, and the price of one more.

The policy's costs are estimates, and a core's memory bandwidth varies tenfold between machines.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

GUESSING_LAPS, PLAIN_LAPS = 16, 6
VERDICT_LAPS = 512  # of the same load, before it is tried again
STALL = 2  # times the median lap
PRICE_MEMORY = 64  # laps
LONGEST_LAP = 4  # times its neighbour, or it has stalled
ESTIMATE_WEIGHT = 2  # in pairs of laps that differ by one guess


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
                self.may_guess = pace(self._guessing) <= pace(self._plain)
        else:
            self.laps_left -= 1


class GuessPrice:
    """The slope of a lap's time against its guesses, over recent pairs of neighbouring laps.

    Neighbours have the same requests, contexts and machine, so only their guesses set them apart.
    """

    def __init__(self) -> None:
        self._pairs = self._tokens = self._squares = self._products = 0.0  # sums that fade

    def add(self, before: Lap, after: Lap) -> None:
        shorter, longer = sorted((before.seconds, after.seconds))
        if longer >= LONGEST_LAP * shorter:
            return
        # A guess is made in one lap and verified in the next, so it counts for a half in each.
        guesses = (after.guessed + after.verified - before.guessed - before.verified) / 2
        laps = (after.seconds - before.seconds) / ((shorter + longer) / 2)
        kept = 1 - 1 / PRICE_MEMORY
        self._pairs = kept * self._pairs + 1
        self._tokens = kept * self._tokens + after.tokens
        self._squares = kept * self._squares + guesses**2
        self._products = kept * self._products + guesses * laps

    def in_tokens(self, estimate: float) -> float:
        """How many take as long as a guess. The estimate holds while laps are few, or all alike."""
        evidence = self._products * self._tokens / max(1, self._pairs)
        return max(0, evidence + ESTIMATE_WEIGHT * estimate) / (self._squares + ESTIMATE_WEIGHT)


class DraftTimer:
    """A load is a count of running streams."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._trials = defaultdict[int, Trial](Trial)  # by load
        self._prices = defaultdict[int, GuessPrice](GuessPrice)
        self._streams, self._lap = 0, Lap(0.0)
        self._neighbour: Lap | None = None  # the lap before, if it can be priced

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
        lap.seconds = self._lap.began - lap.began
        # One in which a stream sat out a step has more spans, and its time follows those.
        is_priced = counts and lap.guessed > 0 and lap.spans == streams
        if is_priced and self._neighbour:
            self.price.add(self._neighbour, lap)
        self._neighbour = lap if is_priced else None
        if counts and streams > 1:  # one is bound by memory on any machine
            (trial := self._trials[streams]).add(lap)
            if not trial.laps_left:
                del self._trials[streams]
