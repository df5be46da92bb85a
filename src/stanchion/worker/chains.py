"""What a pass of the target leaves for a draft to go on from."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from stanchion.core.relative import last_standing
from stanchion.types.step import LAST_SAMPLED, SAMPLE, TOKEN_BYTES, Draw, Drawn, Span

LEAST_MIN_P = 1e-4  # rarer tokens almost never win, and their noise is most of a draw's cost


@dataclass(slots=True)
class Chain:
    """One span's rows that stand, the token that follows them, and the guesses after that."""

    span: Span
    rows: range  # of the pass
    next_token: int
    result: int | None = None  # the index of the result that sampled it, if guesses are wanted
    draw: Draw | None = None  # that result's, as a draft makes it
    guesses: list[int] = field(default_factory=list)  # a negative one failed, and is the last
    queued: int = 0  # draws for guesses; a device may have yet to answer the last
    chance: float = 1.0  # that they are all right

    @property
    def tokens(self) -> list[int]:
        return self.span.tokens[: len(self.rows)]

    @property
    def is_open(self) -> bool:
        """It would take one more guess."""
        is_promising = not self.guesses or self.chance > self.span.least_chance
        return self.draw is not None and len(self.guesses) < self.span.guesses and is_promising

    @property
    def wants_more(self) -> bool:
        return self.queued < self.span.guesses and self.is_open

    @property
    def drawn(self) -> list[int]:
        """The token of each draw so far."""
        return self.guesses + [LAST_SAMPLED] * (self.queued - len(self.guesses))

    def add(self, guess: Drawn) -> None:
        """The target agrees about as often as the square root of the draft's own probability."""
        if self.is_open:
            self.guesses.append(guess.token)
            self.chance *= math.exp(guess.logprob / 2) if guess.token >= 0 else 0

    def next_draw(self) -> Draw:
        """The draw that the target will make if the guesses so far are right: its noise too."""
        assert self.draw is not None
        draw, later = self.draw, [self.next_token, *self.drawn]
        self.queued += 1
        if history := draw.history:  # which may end in LAST_SAMPLED
            history = history[:-TOKEN_BYTES] + array("i", [self.tokens[-1], *later]).tobytes()
        position = draw.position + len(later)
        return Draw(draw.sampler, position, SAMPLE, 0, history, b"", context=draw.context)


def _for_a_draft(draw: Draw) -> Draw:
    min_p = max(draw.sampler.min_p, LEAST_MIN_P)
    sampler = replace(draw.sampler, min_p=min_p, wants_logprobs=True)  # they are its confidence
    return Draw(sampler, draw.position, SAMPLE, 0, draw.history, b"", context=draw.context)


def chains_of(
    spans: list[Span], draws: Sequence[Draw], results: Sequence[Drawn]
) -> Iterator[Chain]:
    first_row = first_draw = 0
    for span in spans:
        count, own = len(span.tokens), slice(first_draw, first_draw + span.scored)
        chain = Chain(span, range(first_row, first_row + count), max(0, span.next_token))
        last = first_draw + last_standing(span, draws[own], results[own])
        if span.scored and draws[last].target == SAMPLE:
            chain.rows = chain.rows[: count - (own.stop - 1 - last)]
            chain.next_token = max(0, results[last].token)
            if span.guesses and results[last].token >= 0:
                chain.result, chain.draw = last, _for_a_draft(draws[last])
        yield chain
        first_row, first_draw = first_row + count, own.stop
