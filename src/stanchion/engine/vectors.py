"""Turns what a pooling model emits into what a request asked for.

The arithmetic is Python's own, in float64, since numpy's depends on the CPU.
"""

import math
import operator
from array import array
from dataclasses import replace

from stanchion.models.pooling import Finish, PoolingModel
from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError, StartupError
from stanchion.types.pooling import PoolingParams

SMALLEST_NORM = 1e-12  # as in PyTorch


def settled(model: PoolingModel, params: PoolingParams) -> PoolingParams:
    """Checked, and with the model's defaults."""
    pooler, use_activation = model.pooler, params.use_activation
    dimensions = pooler.dimensions if params.dimensions is None else params.dimensions
    if dimensions is not None:
        if pooler.task != "embed":
            raise InvalidRequestError("dimensions is only for embeddings", "dimensions")
        dimensions = checks.integer("dimensions", dimensions, 1, model.width)
        if pooler.trained_dimensions and dimensions not in pooler.trained_dimensions:
            raise checks.refuse("dimensions", f"in {list(pooler.trained_dimensions)}", dimensions)
    if use_activation not in (None, False, True):
        raise checks.refuse("use_activation", "true or false", use_activation)
    use_activation = pooler.use_activation if use_activation is None else use_activation
    return replace(params, dimensions=dimensions, use_activation=use_activation)


def check_defaults(model: PoolingModel) -> None:
    try:
        settled(model, PoolingParams())
    except InvalidRequestError as error:
        raise StartupError(f"--pooler-config: {error}") from None


def finish(model: PoolingModel, params: PoolingParams, emitted: bytes) -> "array[float]":
    """`params` are settled."""
    vector = array("f", emitted)[: params.dimensions]
    if params.use_activation:
        return array("f", _activated(model.pooler.activation, vector.tolist()))
    return vector


def cosine(a: "array[float]", b: "array[float]") -> float:
    return math.fsum(map(operator.mul, a, b)) / max(math.hypot(*a) * math.hypot(*b), SMALLEST_NORM)


def _activated(activation: Finish, values: list[float]) -> list[float]:
    match activation:
        case "normalise":
            norm = max(math.hypot(*values), SMALLEST_NORM)
            return [value / norm for value in values]
        case "sigmoid":
            return [_softmax([value, 0.0])[0] for value in values]
        case "softmax":
            return _softmax(values)
    return values


def _softmax(values: list[float]) -> list[float]:
    top = max(values)
    weights = [math.exp(value - top) for value in values]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
