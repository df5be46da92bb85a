"""Picks a replica for a sequence, from its page keys and the replicas' loads."""

import bisect
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

LANDMARK_BITS = 5  # so the last landmark of any prefix is within a sixteenth of its end
WORTHWHILE = 4  # a cached prefix draws a sequence if it is at least this part of it
ROWS_PER_SEQUENCE = 64  # what a stream weighs against the rows of waiting prompts


class Landmark(NamedTuple):
    length: int  # of a prefix, in tokens
    key: bytes


class Load(NamedTuple):
    prefixes: Container[bytes]  # landmarks' keys; with each, those of all shorter ones
    sequences: int  # unfinished
    backlog: int  # rows that come before their first tokens
    received: int  # sequences so far, so that idle replicas take turns


def landmarks(key: Callable[[int], bytes], length: int, stride: int) -> list[Landmark]:
    """The prefixes that routing knows a sequence by: 16 for each doubling of its length."""
    found, blocks = [], 1
    while blocks * stride <= length:
        found.append(Landmark(blocks * stride, key(blocks - 1)))
        blocks += 1 << max(0, blocks.bit_length() - LANDMARK_BITS)
    return found


def shared_length(marks: Sequence[Landmark], prefixes: Container[bytes]) -> int:
    known = bisect.bisect_left(marks, True, key=lambda mark: mark.key not in prefixes)
    return marks[known - 1].length if known else 0


def _crowd(loads: Sequence[Load]) -> float:
    """With this many sequences, a replica's prefixes draw no more.

    By the mean alone, a prefix that all prompts share would never reach a fifth of the replicas.
    """
    counts = [load.sequences for load in loads]
    return min(1.25 * sum(counts) / len(counts) + 2, 2 * min(counts) + 6)


def route(marks: Sequence[Landmark], length: int, loads: Sequence[Load]) -> int:
    """The index of the one with its longest prefix that is not crowded, or of the least loaded."""
    crowd = _crowd(loads)

    def cost(index: int) -> tuple[int, int, int]:
        load = loads[index]
        shared = shared_length(marks, load.prefixes) if load.sequences < crowd else 0
        pull = shared if WORTHWHILE * shared >= length else 0
        return -pull, load.backlog + ROWS_PER_SEQUENCE * load.sequences, load.received

    return min(range(len(loads)), key=cost)
