"""Tables by position, made once in float64 so that every back end uses the same numbers."""

import numpy as np
from numpy.typing import NDArray

from stanchion.ops import DualChunk, Rope, ScoreScale

BLOCK = 8192  # positions at a time, which bounds the float64 temporaries


def rotation_table(rope: Rope, positions: int) -> NDArray[np.float32]:
    """For each position, the cosine of every frequency and then the sine."""
    table = np.empty((positions, 2, len(rope.frequencies)), np.float32)
    for first in range(0, positions, BLOCK):
        angles = np.outer(np.arange(first, min(positions, first + BLOCK)), rope.frequencies)
        table[first : first + BLOCK, 0] = np.cos(angles) * rope.magnitude
        table[first : first + BLOCK, 1] = np.sin(angles) * rope.magnitude
    return table


def rotated_positions(dual_chunk: DualChunk | None, max_length: int) -> int:
    """How many rows the rotation table needs."""
    return max_length if dual_chunk is None else dual_chunk.farthest + 1


def score_scales(
    scale: ScoreScale, dual_chunk: DualChunk | None, positions: int
) -> NDArray[np.float32]:
    """What multiplies the scores of the query at each position.

    It follows the query's own position, not the prompt's length, so that a cache entry depends
    only on the tokens up to it.
    """
    stretch = np.ones(positions)
    if dual_chunk is not None and dual_chunk.trained:
        stretch += 0.1 * np.log(np.maximum(1, np.arange(1, positions + 1) / dual_chunk.trained))
    growth = 1 + scale.growth * np.log1p(np.arange(positions) // scale.period)
    return (scale.factor * stretch**2 * growth).astype(np.float32)
