"""The matrices of latent attention in its absorbed form."""

import numpy as np

from stanchion.checkpoint.matrices import Slice
from stanchion.checkpoint.source import WeightSource
from stanchion.ops import LatentAttention
from stanchion.types.errors import StartupError


def head_matrices(
    source: WeightSource, attention: LatentAttention
) -> tuple[list[Slice], list[Slice]]:
    """For each head, the matrix from its query to the latent, and from the latent to its value.

    The first is a transpose, which cuts across quantisation groups. So both are floats.
    """
    if not attention.heads:
        return [], []
    if (bias := source.bias(attention.expand)) is not None and bias.any():
        raise StartupError(f"{attention.expand.parts[0].name} has a bias, which is not supported")
    slices = source.slices(attention.expand)
    stored = np.concatenate([s.values if s.format.is_float else s.to_float32() for s in slices])
    heads, plain = stored.reshape(attention.heads, -1, attention.latent_size), attention.plain_size
    return (
        [Slice.of_floats(head[:plain].T) for head in heads],
        [Slice.of_floats(head[plain:]) for head in heads],
    )
