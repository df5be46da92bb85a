"""Tiles of like height run as one batch, padded to the tallest."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stanchion.backends.device.batch import Tiles


class Stack(NamedTuple):
    rows: Tensor  # [tiles, height]; a short tile repeats its first row
    is_real: Tensor  # like the rows
    first_keys: Tensor  # [tiles, 1]
    end_keys: Tensor
    most_keys: int  # of any tile

    def scatter(self, values: Tensor, out: Tensor) -> None:
        """`out` has a last row to spare, for the padding."""
        out[self.rows.masked_fill(~self.is_real, len(out) - 1)] = values.to(out.dtype)


def stacks(tiles: Tiles) -> Iterator[Stack]:
    _, heights, first_keys, end_keys, _ = tiles.on_host.T
    end = 0
    for count in np.unique(np.frexp(heights)[1], return_counts=True)[1][::-1].tolist():
        own = slice(end, end := end + count)
        row, rows, first_key, end_key, _ = tiles.table[own, :, None].long().unbind(1)
        offsets = torch.arange(int(heights[own.start]), device=row.device)
        is_real, most_keys = offsets < rows, int((end_keys - first_keys)[own].max())
        yield Stack(row + offsets * is_real, is_real, first_key, end_key, most_keys)
