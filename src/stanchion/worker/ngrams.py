"""Keeps an index of a sequence's n-grams, so that a look-up does not grow with its context."""

from array import array
from bisect import bisect_left

import numpy as np

from stanchion.core.ngrams import Text, lookup, search, suffix_lengths
from stanchion.types.speculation import Speculation
from stanchion.types.step import TOKEN_BYTES, Context

LEAST_INDEXED, MOST_INDEXED = 512, 4096  # tokens at a time; those that wait are searched in turn
ODD, WORD, PLACE = 0x9E3779B97F4A7C15, 2**64 - 1, 2**32 - 1
INDEX_BYTES = 256 << 20  # for all seats, or many choices of a long prompt could exhaust the host
INDEXING_SEATS = 4  # in a step, or many new prompts together would hold it up
STALE_STEPS = 64  # away for so long, a seat is not merely in another stage of the pipeline


class NGrams:
    """One sequence's. Its index is a sorted array: an n-gram's hash, and below it where it ends."""

    def __init__(self, context: Context, speculation: Speculation) -> None:
        self.context, self._speculation = context, speculation
        self._lengths = suffix_lengths(speculation.shortest, speculation.longest)
        self._text = bytearray()
        self.last_step = 0  # in which it guessed
        self.drop_index()

    @property
    def index_bytes(self) -> int:
        return self._index.nbytes

    def drop_index(self) -> None:
        self._index = memoryview(array("Q"))
        self._indexed = 0  # it has the n-grams that end up to here

    def guess(self, position: int, sampled: list[int], may_index: bool = True) -> list[int]:
        """After tokens sampled from `position` on, which replace any from a failed step."""
        text, known = self._text, self.context.tokens
        del text[position * TOKEN_BYTES :]
        text += known[len(text) // TOKEN_BYTES : position]
        if len(text) < position * TOKEN_BYTES:  # the step before failed
            return []
        text += array("i", sampled)
        if may_index and (waiting := min(position, len(known)) - self._indexed) >= LEAST_INDEXED:
            self._extend_index(self._indexed + min(waiting, MOST_INDEXED))
        return lookup(text, self._speculation, self._indexed, self._find)

    def _find(self, suffix: Text) -> int:
        key = 0
        for token in reversed(array("i", suffix)):
            key = (key + token + 1) * ODD & WORD
        at = bisect_left(self._index, key & ~PLACE)
        if at == len(self._index) or self._index[at] ^ key > PLACE:
            return 0
        end = self._index[at] & PLACE
        # Each rank guesses for itself, so a clash of hashes must not show what it has indexed.
        is_match = self._text.endswith(suffix, 0, end * TOKEN_BYTES)
        return end if is_match else search(self._text, suffix, 0)

    def _extend_index(self, end: int) -> None:
        first = max(0, self._indexed - self._lengths[-1])
        part = self._text[first * TOKEN_BYTES : end * TOKEN_BYTES]
        tokens = np.frombuffer(part, np.int32).astype(np.uint64) + np.uint64(1)
        ends = np.arange(self._indexed + 1, end + 1, dtype=np.uint64)
        keys, entries = np.zeros(len(ends), np.uint64), []
        for length in range(1, min(self._lengths[-1], end) + 1):
            count = min(len(ends), end - length + 1)
            ends, keys = ends[-count:], keys[-count:]
            keys = (keys + tokens[: len(tokens) - length + 1][-count:]) * np.uint64(ODD)
            if length in self._lengths:
                entries.append(keys & ~np.uint64(PLACE) | ends)
        if entries:
            # A stable sort finds the two runs, and only merges them.
            both = np.concatenate([np.asarray(self._index), np.sort(np.concatenate(entries))])
            both.sort(kind="stable")
            self._index = both.data
        self._indexed = end


class SeatNGrams:
    """Each seat's n-grams. Their indexes share a budget of memory, and take turns to grow."""

    def __init__(self) -> None:
        self.by_seat: dict[int, NGrams] = {}
        self._step = self._turns = 0

    def start_step(self) -> None:
        """With no room left, the seats that have long been away give theirs up."""
        has_room = sum([own.index_bytes for own in self.by_seat.values()]) < INDEX_BYTES
        for own in () if has_room else self.by_seat.values():
            if self._step - own.last_step >= STALE_STEPS:
                own.drop_index()
        self._step, self._turns = self._step + 1, INDEXING_SEATS if has_room else 0

    def guess(self, context: Context, position: int, sampled: list[int]) -> list[int]:
        own = self.by_seat.get(context.seat)
        if own is None or own.context is not context:
            assert context.lookup is not None
            own = self.by_seat[context.seat] = NGrams(context, context.lookup)
        own.last_step, held = self._step, own.index_bytes
        guesses = own.guess(position, sampled, self._turns > 0)
        self._turns -= own.index_bytes > held
        return guesses
