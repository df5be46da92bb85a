"""Arithmetic within a row: norms and activations."""

import torch
from torch import Tensor
from torch.nn import functional

from stanchion.backends.device.weights import NormWeights
from stanchion.ops import Activation


def normalise(x: Tensor, norm: NormWeights) -> Tensor:
    """The last axis holds one or more heads, each as wide as the norm."""
    x = torch.unflatten(x, -1, (-1, norm.groups, len(norm.weight) // norm.groups))
    if norm.centred:
        x = x - x.mean(-1, keepdim=True)
    x = (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon)).flatten(-2)
    x = x * norm.weight
    return (x if norm.bias is None else x + norm.bias).flatten(-2)


def activate(x: Tensor, activation: Activation | None) -> Tensor:
    if activation is None:
        return x
    match activation.kind:
        case "silu":
            return functional.silu(x)
        case "gelu":
            return functional.gelu(x, approximate="tanh")
        case "gelu_erf":
            return functional.gelu(x)
        case "relu2":
            return x.relu().square()
        case "sigmoid":
            return x.sigmoid()
        case "softcap":
            return activation.limit * (x / activation.limit).tanh()
        case "clamped_swiglu":
            x = x.clamp(max=activation.limit)
            return x * (1.702 * x).sigmoid()


def gate(x: Tensor, activation: Activation | None) -> Tensor:
    """The activation of the first half of the last axis, times the second half."""
    first, second = x.tensor_split(2, -1)
    if activation and activation.kind == "clamped_swiglu":
        second = second.clamp(-activation.limit, activation.limit) + 1
    return activate(first, activation) * second
