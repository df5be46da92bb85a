"""What a pass of the target leaves for a draft to go on from."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from stanchion.types.step import SAMPLE, Draw, Drawn, Span

TOKEN_BYTES = array("i").itemsize
LEAST_MIN_P = 1e-4  # rarer tokens almost never win, and their noise is most of a draw's cost


@dataclass(slots=True)
class Chain:
    """One span's rows that stand, the token that follows them, and the guesses after that."""

    span: Span
    rows: range  # of the pass
    next_token: int
    result: int | None = None  # the index of the result that sampled it, if guesses are wanted
    draw: Draw | None = None  # that result's
    guesses: list[int] = field(default_factory=list)  # a negative one failed, and is the last
    chance: float = 1.0  # that they are all right

    @property
    def tokens(self) -> list[int]:
        return self.span.tokens[: len(self.rows)]

    @property
    def wants_more(self) -> bool:
        is_promising = not self.guesses or self.chance > self.span.least_chance
        return self.draw is not None and len(self.guesses) < self.span.guesses and is_promising

    def add(self, guess: Drawn) -> None:
        """The target agrees about as often as the square root of the draft's own probability."""
        self.guesses.append(guess.token)
        self.chance *= math.exp(guess.logprob / 2) if guess.token >= 0 else 0

    def next_draw(self, mask: bytes) -> Draw:
        """The draw that the target will make if the guesses so far are right: its noise too."""
        assert self.draw is not None
        later, history = [self.next_token, *self.guesses], self.draw.history
        if history:
            history = history[: self.draw.position * TOKEN_BYTES] + array("i", later).tobytes()
        sampler = replace(self.draw.sampler, min_p=max(self.draw.sampler.min_p, LEAST_MIN_P))
        return Draw(sampler, self.draw.position + len(later), SAMPLE, 0, history, mask)


def chains_of(
    spans: list[Span], draws: Sequence[Draw], results: Sequence[Drawn]
) -> Iterator[Chain]:
    """Rows stand up to the first whose sampled token is not the span's next, as in the commit."""
    first_row = first_draw = 0
    for span in spans:
        count, following = len(span.tokens), [*span.tokens[1:], span.next_token]
        chain = Chain(span, range(first_row, first_row + count), max(0, span.next_token))
        for index, row in enumerate(range(count - span.scored, count), first_draw):
            if draws[index].target == SAMPLE and (token := results[index].token) != following[row]:
                chain.rows, chain.next_token = chain.rows[: row + 1], max(0, token)
                if span.guesses and token >= 0:
                    chain.result, chain.draw = index, draws[index]
                break
        yield chain
        first_row, first_draw = first_row + count, first_draw + span.scored
