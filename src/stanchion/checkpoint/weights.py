"""Checks a checkpoint's tensors against its model, and serves them to a back end."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from stanchion.checkpoint import quantise
from stanchion.checkpoint.formats.ascend import choose_norms
from stanchion.checkpoint.formats.encoding import Encoding, Module, ReadRows
from stanchion.checkpoint.formats.floats import UNQUANTISED
from stanchion.checkpoint.formats.methods import Method
from stanchion.checkpoint.matrices import FLOAT32, Format, Slice
from stanchion.checkpoint.names import as_model_names_them, tower_of
from stanchion.checkpoint.source import Floats
from stanchion.checkpoint.tensors import Expected, Tensors, check, cut_rows
from stanchion.models.towers.tower import Tower
from stanchion.ops import Call, Embed, Linear, Model, Norm, Part, Vector, costs

# Scales for activations and for the cache, which are not quantised as their writer planned.
UNUSED_SCALES = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale"),
    *(".output_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
    *(".k_bias", ".v_bias"),  # of ModelOpt's affine cache
)


class StoredWeights:
    """The WeightSource for a checkpoint."""

    def __init__(
        self, published: Tensors, model: Model, method: Method, quantization: str | None = None
    ) -> None:
        self._model, self._method, self._calls = model, method, model.trace.calls
        self._bits = quantise.bits_at_load(quantization, method.name)
        self.tensors = as_model_names_them(published, model)
        choose_norms(self.tensors, self._calls)
        self._tables = {c.op.table.parts[0].name for c in self._calls if isinstance(c.op, Embed)}
        self._modules: dict[str, tuple[Module, Encoding]] = {}

    def check(self, tower: Tower | None = None) -> None:
        def ignores(name: str) -> bool:
            is_unused = self._method.name is not None and name.endswith(UNUSED_SCALES)
            return is_unused or tower_of(name) is not None or self._model.ignores(name)

        expected = dict(self._expected(self._calls + (tower.calls if tower else [])))
        if tower:
            expected[tower.positions.name] = Expected(tower.positions.shape)
        check(self.tensors, expected, ignores)

    def _expected(self, calls: Sequence[Call]) -> Iterator[tuple[str, Expected]]:
        adds_biases = self._method.name == "ascend"  # by smoothing outliers
        for vector in costs.weights(calls, Vector):
            yield vector.name, Expected(vector.shape)
        for norm in costs.weights(calls, Norm):
            if norm.name is not None:
                yield f"{norm.name}.weight", Expected((norm.width,))
                if norm.bias or adds_biases:
                    yield f"{norm.name}.bias", Expected((norm.width,), required=norm.bias)
        for linear in costs.weights(calls, Linear):
            for module, encoding in self._stored(linear):
                tensors = encoding.tensors(module)
                if linear.bias or adds_biases:
                    is_needed = linear.bias and "quant_bias" not in tensors
                    tensors["bias"] = Expected((module.outputs,), required=is_needed)
                yield from ((f"{module.name}.{end}", tensor) for end, tensor in tensors.items())

    def _stored(self, linear: Linear) -> list[tuple[Module, Encoding]]:
        """Each of its modules once."""
        parts = {part.name: part for part in linear.parts}
        return [self._module(part, linear.inputs) for part in parts.values()]

    def _module(self, part: Part, inputs: int) -> tuple[Module, Encoding]:
        if part.name not in self._modules:
            module = Module(self.tensors, part.name, part.outputs, inputs, part.transposed)
            self._modules[part.name] = module, self._encoding(module)
        return self._modules[part.name]

    def _encoding(self, module: Module) -> Encoding:
        """The first that fits its tensors, or else the nearest, whose faults `check` names."""
        quantised = [encoding for encoding, _ in self._method.rules]
        candidates = [*quantised, *UNQUANTISED.values()]
        for encoding in candidates:
            expected = encoding.tensors(module).items()
            if not any(wanted.fault(name, module.get(name)) for name, wanted in expected):
                return encoding

        def likeness(encoding: Encoding) -> int:
            stored = ((module.get(n), e.kinds) for n, e in encoding.tensors(module).items())
            return sum(1 + (tensor.kind in kinds) for tensor, kinds in stored if tensor)

        return max(candidates, key=likeness)

    def format(self, linear: Linear) -> Format:
        """Parts that the kernels cannot run as one are widened, which loses nothing."""
        if format := quantise.format_at_load(linear, self._bits):
            return format
        stored = self._stored(linear.whole)
        formats = {encoding.format(linear.inputs) for _, encoding in stored}
        orders = (encoding.order(module) for module, encoding in stored)
        distinct = {None if order is None else order.tobytes() for order in orders}
        if len(formats) > 1 or len(distinct) > 1:
            return FLOAT32
        (format,), is_table = formats, stored[0][0].name in self._tables
        return FLOAT32 if is_table and (format.kind == "fp4" or any(distinct)) else format

    def origin(self, linear: Linear) -> Hashable:
        """Places in files stand for names: a tied head is a head to its draft."""

        def place(part: Part) -> Hashable:
            module, encoding = self._module(part, linear.inputs)
            return *map(module.get, [*encoding.tensors(module), "bias"]), part.rows

        unnamed = replace(linear, parts=(), selected_from=None)
        return unnamed, self.format(linear), *map(place, linear.parts)

    def slices(self, linear: Linear) -> Iterator[Slice]:
        format, opened = self.format(linear), dict[str, ReadRows]()
        for part in linear.parts:
            if part.name not in opened:
                module, encoding = self._module(part, linear.inputs)
                opened[part.name] = encoding.open(module)
            for own in cut_rows(part.rows, linear.inputs):
                rows = opened[part.name](range(own[0], own[-1] + 1)).every(own.step)
                if rows.format == format:
                    yield rows
                elif format == FLOAT32:
                    yield Slice.of_floats(rows.to_float32())
                else:
                    yield quantise.quantise(rows.to_float32(), format)

    def bias(self, linear: Linear) -> Floats | None:
        stored = self._stored(linear.whole)
        biases = {module.name: encoding.bias(module) for module, encoding in stored}
        if not linear.parts or all(bias is None for bias in biases.values()):
            return None
        pieces = ((biases[part.name], part.rows) for part in linear.parts)
        return np.concatenate(
            [np.zeros(len(rows), np.float32) if b is None else b[rows] for b, rows in pieces]
        )

    def norm(self, norm: Norm) -> tuple[Floats, Floats | None]:
        if norm.name is None:
            return np.ones(norm.width, np.float32), None
        weight = self.tensors[f"{norm.name}.weight"].floats()[:, 0]
        bias = self.tensors.get(f"{norm.name}.bias")
        weight = weight + np.float32(norm.offset) if norm.offset else weight
        return weight, bias.floats()[:, 0] if bias else None

    def vector(self, vector: Vector) -> Floats:
        whole = self.tensors[vector.name].floats().reshape(vector.shape[0], -1)
        return whole[[row for rows in vector.rows for row in rows]].ravel()
