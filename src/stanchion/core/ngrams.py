"""N-gram guesses: what followed the earliest other match of the longest suffix that has one."""

import functools
from array import array
from collections.abc import Callable

from stanchion.types.speculation import Speculation
from stanchion.types.step import TOKEN_BYTES

MOST_LENGTHS = 8  # of suffixes, since a worker's index takes eight bytes a token for each

Text = bytes | bytearray  # int32 tokens


@functools.cache
def suffix_lengths(shortest: int, longest: int) -> list[int]:
    if longest - shortest < MOST_LENGTHS:
        return list(range(shortest, longest + 1))
    factor = (longest / shortest) ** (1 / (MOST_LENGTHS - 1))
    return sorted({round(shortest * factor**step) for step in range(MOST_LENGTHS)})


def lookup(
    text: Text,
    speculation: Speculation,
    indexed: int = 0,
    find: Callable[[Text], int] = lambda suffix: 0,
) -> list[int]:
    """`find` gives the end of the earliest match within the first `indexed` tokens, or 0."""
    follower, count = 0, speculation.tokens
    for length in suffix_lengths(speculation.shortest, speculation.longest):
        suffix = text[-length * TOKEN_BYTES :]
        # A longer suffix ends no earlier than a shorter one, so the searches add up to one pass.
        first = max(0, max(follower, indexed + 1) - length)
        if not (end := (indexed and find(suffix)) or search(text, suffix, first)):
            break
        follower = end
    if not follower:
        return []
    # A match near the end means a loop, so the draft goes round it again.
    period = array("i", text[follower * TOKEN_BYTES : (follower + count) * TOKEN_BYTES]).tolist()
    return (period * -(-count // len(period)))[:count]


def search(text: Text, suffix: Text, first: int) -> int:
    """The end of the earliest match from token `first` on, or 0. The text's own end is none."""
    at = first * TOKEN_BYTES
    while (at := text.find(suffix, at, -TOKEN_BYTES)) > 0 and at % TOKEN_BYTES:
        at += 1
    return (at + len(suffix)) // TOKEN_BYTES if at >= 0 else 0
