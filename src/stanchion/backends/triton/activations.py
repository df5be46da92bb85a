"""The activations."""

# mypy: allow-untyped-decorators

from typing import Any

import triton
import triton.language as tl

from stanchion.ops import Activation


def activation_arguments(activation: Activation | None) -> dict[str, Any]:
    return {"ACTIVATION": activation and activation.kind, "LIMIT": activation and activation.limit}


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 88.0, tl.PropagateNan.ALL)))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """NaN stays NaN, so that a row which has gone wrong is noticed."""
    if ACTIVATION == "silu":
        x *= sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "gelu_erf":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0, x * x)
    elif ACTIVATION == "sigmoid":
        x = sigmoid(x)
    elif ACTIVATION == "softcap":
        x = LIMIT * (2 * sigmoid(x * (2 / LIMIT)) - 1)
    elif ACTIVATION == "clamped_swiglu":
        x = tl.where(x > LIMIT, LIMIT, x)
        x *= sigmoid(1.702 * x)
    return x


@triton.jit
def gate(x: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "clamped_swiglu":
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    return activate(x, ACTIVATION, LIMIT) * up
