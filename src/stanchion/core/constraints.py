"""Constraints on the next token, as bit sets."""

from collections.abc import Iterable, Sequence

from stanchion.types.request import ANY_TOKEN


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


class BadWords:
    """Bans the token that would complete a word."""

    def __init__(self, words: Iterable[Sequence[int]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for *stem, last in words:
            self._endings.setdefault(tuple(stem), []).append(last)
        self._always = ~bit_set(self._endings.pop((), []))
        self._lengths = {len(stem) for stem in self._endings}

    def allowed(self, generated: Sequence[int]) -> int:
        stems = (tuple(generated[-length:]) for length in self._lengths)
        banned = [token for stem in stems for token in self._endings.get(stem, ())]
        return self._always & ~bit_set(banned)
