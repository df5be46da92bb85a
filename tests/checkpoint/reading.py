"""A checkpoint's weights as a back end is given them, with no kernel between."""

import numpy as np

from stanchion.checkpoint.identity import identify, open_model
from stanchion.ops import Linear, Norm, Vector, costs


def read_linears(folder):
    """Each linear's format and weights, by the name of its first module."""
    model, source = open_model(identify(folder), None)
    return {
        linear.parts[0].name: (source.format(linear), floats_of(source, linear))
        for linear in costs.weights(model.trace.calls, Linear)
    }


def floats_of(source, linear):
    return np.concatenate([rows.to_float32() for rows in source.slices(linear)])


def read_all(folder):
    """Every array, in the order of use."""
    model, source = open_model(identify(folder), None)
    calls = model.trace.calls
    return [
        *((floats_of(source, each), source.bias(each)) for each in costs.weights(calls, Linear)),
        *map(source.norm, costs.weights(calls, Norm)),
        *map(source.vector, costs.weights(calls, Vector)),
    ]
