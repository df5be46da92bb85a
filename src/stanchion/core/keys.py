"""Page keys: a chain of hashes, one for each full block of `stride` tokens.

A key covers all that decides its block's rows. Coordinates follow from the tokens and pictures.
"""

import bisect
import hashlib
from array import array
from collections.abc import Sequence
from operator import attrgetter, itemgetter

from stanchion.types.adapters import Adapter
from stanchion.types.pictures import Placement


def root_key(salt: bytes, adapter: Adapter | None) -> bytes:
    return hashlib.sha256(
        hashlib.sha256(salt).digest() + (adapter.digest if adapter else b"")
    ).digest()


def next_key(
    parent: bytes,
    tokens: "array[int]",
    start: int,
    end: int,
    pictures: Sequence[Placement],
    joined: Sequence[tuple[int, int]],
) -> bytes:
    """Of the block from `start` to `end`. What began in an earlier block is in `parent`."""
    if not (pictures or joined):
        return hashlib.sha256(parent + tokens[start:end].tobytes()).digest()
    first, last = (bisect.bisect_left(joined, at, key=itemgetter(0)) for at in (start, end))
    ranges = [tuple(bounds) for bounds in joined[first:last]]
    if ranges:  # their rows see ahead
        end = max(end, ranges[-1][1])
    by_position = attrgetter("position")
    first, last = (bisect.bisect_left(pictures, at, key=by_position) for at in (start, end))
    placed = [(each.position, each.picture.digest) for each in pictures[first:last]]
    marks = repr((ranges, placed)).encode() if ranges or placed else b""
    return hashlib.sha256(parent + tokens[start:end].tobytes() + marks).digest()


def prompt_keys(
    prompt: "array[int]",
    salt: bytes,
    stride: int,
    *,
    adapter: Adapter | None = None,
    pictures: Sequence[Placement] = (),
    joined: Sequence[tuple[int, int]] = (),
) -> list[bytes]:
    keys = [root_key(salt, adapter)]
    for end in range(stride, len(prompt) + 1, stride):
        keys.append(next_key(keys[-1], prompt, end - stride, end, pictures, joined))
    return keys[1:]
