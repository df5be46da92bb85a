"""RMS normalisation."""

import torch
from torch import Tensor

from stanchion.ops.tensors.weights import NormWeights


def normalise(x: Tensor, norm: NormWeights) -> Tensor:
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight
    return x if norm.bias is None else x + norm.bias
