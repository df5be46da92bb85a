"""Resolves a span that was scheduled before the one that it follows had returned.

The worker does so to run it, and the scheduler to mask, repeat or commit it. Both go by the results
of the span before and nothing else, so they agree.
"""

import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from stanchion.types.cache import CacheGroup
from stanchion.types.step import AXES, SAMPLE, Draw, Drawn, Span


class Ending(NamedTuple):
    """What a span leaves for the next."""

    sampled: list[int]  # by the draws that stand
    guesses: Sequence[int] = ()  # at the tokens after those; a negative one failed, and is the last


def last_standing(span: Span, draws: Sequence[Draw], results: Sequence[Drawn]) -> int:
    """The index of the last of its draws whose row has the right token, and which had its mask."""
    last = span.scored - 1
    for index in range(last):
        is_wrong = results[index].token != span.tokens[index - last]
        if draws[index].target == SAMPLE and (is_wrong or draws[index + 1].awaits_mask):
            return index
    return last


def ending_of(span: Span, draws: Sequence[Draw], results: Sequence[Drawn]) -> Ending:
    """A draw that gave no token has ended its request, so any token will do in its place."""
    last = last_standing(span, draws, results)
    sampled = [max(0, results[i].token) for i in range(last + 1) if draws[i].target == SAMPLE]
    return Ending(sampled, results[last].guesses)


def resolve(
    span: Span, draw: Draw, before: Ending, groups: Sequence[CacheGroup]
) -> tuple[Span, list[Draw]]:
    """The ordinary span that it stands for, and a draw for each row.

    After a failed step `before` may be another span's. The rows then still keep within the leeway.
    """
    assert span.leeway is not None
    sampled = before.sampled[: span.leeway.slack + 1] or [0]
    guesses = before.guesses[: span.leeway.drafts]
    drafts = list(itertools.takewhile(lambda guess: guess >= 0, guesses))
    start, tokens = span.start + len(sampled) - 1, [sampled[-1], *drafts]
    tables = [
        table[left:] if (left := group.first_page(start) - group.first_page(span.start)) else table
        for group, table in zip(groups, span.tables, strict=True)
    ]
    if coordinates := span.coordinates:
        first = array("i", coordinates)[0] + start - span.start
        coordinates = array("i", [first + n // AXES for n in range(AXES * len(tokens))]).tobytes()
    resolved = Span(
        start, tokens, tables, len(tokens), (), coordinates, (), span.adapter, span.guesses, SAMPLE,
        span.least_chance, span.seat,
    )  # fmt: skip
    draws = []
    for row in range(len(tokens)):
        history = draw.history and array("i", sampled + drafts[:row]).tobytes()
        draws.append(draw.at(start + row + 1, history))
    return resolved, draws
