"""Constraints on the next token, as bit sets."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial

from stanchion.types.request import ANY_TOKEN

TOKEN_BYTES = array("i").itemsize
CACHED_MASKS = 16


def bit_set(tokens: Iterable[int]) -> int:
    members = set(tokens)
    bits = bytearray(max(members, default=0) // 8 + 1)
    for token in members:
        bits[token >> 3] |= 1 << (token & 7)
    return int.from_bytes(bits, "little")


class OnlyTokens:
    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens = bit_set(tokens)

    def allowed(self, generated: Sequence[int]) -> int:
        return self._tokens


class MinTokens:
    def __init__(self, count: int, stop_tokens: Iterable[int]) -> None:
        self._count = count
        self._early = ~bit_set(stop_tokens)

    def allowed(self, generated: Sequence[int]) -> int:
        return self._early if len(generated) < self._count else ANY_TOKEN


# These read only how many tokens there are, so they need not wait for one that is being sampled.
BY_COUNT = OnlyTokens, MinTokens


class BadWords:
    """Bans the token that would complete a word.

    Each word's stem is kept backwards, so the stems that a text ends with begin its reverse. They
    all begin the last stem that sorts no later than it, which one bisection finds.
    """

    def __init__(self, words: Iterable[Sequence[int]]) -> None:
        endings: dict[bytes, list[int]] = {b"": []}
        for word in words:
            endings.setdefault(_backwards(word[:-1]), []).append(word[-1])
        self._stems = sorted(endings)
        self._longest = max(map(len, self._stems)) // TOKEN_BYTES
        self._parents = [0]  # of each stem, the longest other one that begins it
        for index, stem in enumerate(self._stems[1:]):
            self._parents.append(self._longest_start(stem, index))
        # Not a method, which would keep the words in a reference cycle.
        mask = partial(_mask_after, [endings[stem] for stem in self._stems], self._parents)
        self._allowed_after = lru_cache(CACHED_MASKS)(mask)

    def allowed(self, generated: Sequence[int]) -> int:
        text = _backwards(generated[max(0, len(generated) - self._longest) :])
        return self._allowed_after(self._longest_start(text, bisect_right(self._stems, text) - 1))

    def _longest_start(self, text: bytes, index: int) -> int:
        while not text.startswith(self._stems[index]):
            index = self._parents[index]
        return index


def _mask_after(endings: list[list[int]], parents: list[int], stem: int) -> int:
    banned = list(endings[0])
    while stem:
        banned += endings[stem]
        stem = parents[stem]
    return ~bit_set(banned)


def _backwards(tokens: Sequence[int]) -> bytes:
    return array("i", tokens)[::-1].tobytes()
