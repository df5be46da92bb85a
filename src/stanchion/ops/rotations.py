"""RoPE tables, made once in float64 so that every back end rotates by the same numbers."""

import numpy as np
from numpy.typing import NDArray

from stanchion.ops.protocol import Rope

BLOCK = 8192  # positions at a time, which bounds the float64 temporaries


def rotation_table(rope: Rope, positions: int) -> NDArray[np.float32]:
    """For each position, the cosine of every frequency and then the sine."""
    table = np.empty((positions, 2, len(rope.frequencies)), np.float32)
    for first in range(0, positions, BLOCK):
        angles = np.outer(np.arange(first, min(positions, first + BLOCK)), rope.frequencies)
        table[first : first + BLOCK, 0] = np.cos(angles) * rope.magnitude
        table[first : first + BLOCK, 1] = np.sin(angles) * rope.magnitude
    return table
