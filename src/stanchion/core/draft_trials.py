"""Times a steady load with guesses and then without, and stops guesses that lose.

The policy's costs are estimates, and a core's memory bandwidth varies tenfold between machines.
One stream is bound by memory on all of them, but a few may already be bound by arithmetic.
"""

from collections.abc import Callable
from dataclasses import dataclass

SETTLING_STEPS = 3  # in which a draft catches up, or its last guesses are verified
GUESSING_STEPS, PLAIN_STEPS = 16, 6
VERDICT_STEPS = 512  # of the same load, before it is tried again
TOLERANCE = 1.05


@dataclass(slots=True)
class Verdict:
    pays: bool
    spans_left: int


class DraftTrials:
    """A load is a count of running streams. A prompt or a change of load voids a trial."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._verdicts: dict[int, Verdict] = {}  # by load
        self._streams = self._spans = self._tokens = 0
        self._began = 0.0
        self._guessing_pace: float | None = None  # in seconds a token, once the first half is over

    @property
    def may_guess(self) -> bool:
        verdict = self._verdicts.get(self._streams)
        return verdict.pays if verdict else self._guessing_pace is None

    def note(self, streams: int, is_decoding: bool, has_guessed: bool, tokens: int) -> None:
        """For each span that is committed."""
        if streams != self._streams or not is_decoding:
            self._streams, self._spans, self._guessing_pace = streams, 0, None
        elif verdict := self._verdicts.get(streams):
            verdict.spans_left -= 1
            if not verdict.spans_left:
                del self._verdicts[streams]
        elif streams > 1 and (has_guessed or self._spans or self._guessing_pace is not None):
            self._advance(tokens)

    def _advance(self, tokens: int) -> None:
        self._spans, self._tokens = self._spans + 1, self._tokens + tokens
        timed = GUESSING_STEPS if self._guessing_pace is None else PLAIN_STEPS
        if self._spans == SETTLING_STEPS * self._streams:
            self._began, self._tokens = self._clock(), 0
        elif self._spans == (SETTLING_STEPS + timed) * self._streams:
            self._spans, pace = 0, (self._clock() - self._began) / self._tokens
            if self._guessing_pace is None:
                self._guessing_pace = pace
            else:
                pays, self._guessing_pace = self._guessing_pace <= TOLERANCE * pace, None
                self._verdicts[self._streams] = Verdict(pays, VERDICT_STEPS * self._streams)
