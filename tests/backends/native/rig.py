"""Runs single ops on the native back end, on random weights."""

import itertools
import zlib

import numpy as np

from stanchion.backends.native.pages import Pages
from stanchion.backends.native.recorder import Recorder
from stanchion.backends.native.weights import Weights
from stanchion.checkpoint.matrices import Slice
from stanchion.ops import Columns, Trace, costs
from stanchion.types.cache import CacheShape
from stanchion.types.step import Span


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


class RandomWeights:
    """Each weight follows from its name, unless it is given: a Slice for a linear, or an array."""

    def __init__(self, given=None):
        self._given = given or {}

    def named(self, name, *shape):
        return self._given.get(name, normal(*shape, seed=zlib.crc32(name.encode())))

    def stored(self, linear):
        (part,) = linear.parts
        if part.name in self._given:
            return self._given[part.name]
        whole = self.named(part.name, part.outputs, linear.inputs) / np.float32(linear.inputs**0.5)
        return Slice.of_floats(whole[part.rows])

    def matrix(self, linear):
        return self.stored(linear).to_float32().astype(float)

    def format(self, linear):
        return self.stored(linear).format

    def slices(self, linear):
        whole = self.stored(linear)
        for rows in slice(1), slice(1, None):
            factors = None if whole.factors is None else whole.factors[rows]
            parts = whole.values[rows], whole.scales[rows], whole.zeros[rows]
            if len(parts[0]):
                yield Slice(whole.format, *parts, factors, whole.order)

    def bias(self, linear):
        name = f"{linear.parts[0].name}.bias"
        return self.named(name, linear.stored_rows) if linear.bias else None

    def norm(self, norm):
        weight = self.named(norm.name, norm.width) if norm.name else np.ones(norm.width, np.float32)
        return weight, self.named(f"{norm.name}.bias", norm.width) if norm.bias else None

    def vector(self, vector):
        return self.named(vector.name, vector.size)


class Rig:
    """`forward` is given a value for each of `inputs`, or the tokens if there are none.

    The inputs have a row for each position. The cache starts full of NaN, and holds two sequences.
    """

    def __init__(
        self,
        kernels,
        forward,
        *inputs,
        length=None,
        given=None,
        cache_type="float32",
        page_size=16,
        threads=3,
        round_inputs=False,
        int16=False,
    ):
        ends = np.cumsum([0, *(x.shape[1] for x in inputs)]).tolist()
        columns = [Columns((range(a, b),)) for a, b in itertools.pairwise(ends)]
        trace = Trace(lambda x: forward(*([take(x) for take in columns] or [x])), ends[-1])
        self.length = length = length or len(inputs[0])
        self.inputs = np.hstack([np.empty((length, 0)), *inputs])
        self.source, pool = RandomWeights(given), kernels.Pool(threads)
        self.weights = Weights(kernels, pool, trace.calls, self.source, round_inputs, int16)
        self.groups = costs.cache_groups(trace.calls, trace.calls, page_size, cache_type)
        self._counts = [-(-length // group.page_size) for group in self.groups]
        shape = CacheShape(self.groups, tuple(2 * count for count in self._counts), length)
        self.pages = Pages(kernels, shape, cache_type)
        self._recorder = Recorder(kernels, pool, self.weights, self.pages, 2 * length)
        self._x = self._recorder.buffer(ends[-1])
        self._out = trace.run(self._recorder.record, self._x).array
        self.spoil_cache()

    def spoil_cache(self):
        for memory in self.pages.memory:
            memory[:] = 0xFF

    def span(self, start, end, sequence=0, tokens=None):
        tables = [
            [2 * (count - 1 - index) + sequence for index in range(-(-end // group.page_size))][
                group.first_page(start) :
            ]
            for group, count in zip(self.groups, self._counts, strict=True)
        ]
        return Span(start, tokens or [0] * (end - start), tables, 0)

    def run(self, *spans, inputs=None, given=None):
        spans = list(spans or [self.span(0, self.length)])
        if inputs is None:
            inputs = np.vstack([self.inputs[span.start : span.end] for span in spans])
        self._x.array[: len(inputs)], self._out[:] = inputs, np.nan
        slots = [span.adapter for span in spans for _ in span.tokens]
        self._recorder.run(spans, len(inputs), slots, given)
        assert np.isnan(self._out[len(inputs) :]).all()
        return self._out[: len(inputs)].copy()

    def run_in_pieces(self, *cuts):
        self.spoil_cache()
        bounds = [0, *cuts, self.length]
        return np.vstack([self.run(self.span(a, b)) for a, b in itertools.pairwise(bounds)])
