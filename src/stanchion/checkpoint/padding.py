"""Reads a checkpoint as if its vocabulary had been padded to another size.

Qwen2.5's models share a tokenizer, but pad their tables to 151,936 or 152,064 rows. A draft that
takes its target's size needs no case of its own in any back end or sampler.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from stanchion.checkpoint.formats.methods import Method
from stanchion.checkpoint.matrices import Format, Slice
from stanchion.checkpoint.source import Floats
from stanchion.checkpoint.tensors import Tensors
from stanchion.checkpoint.weights import StoredWeights
from stanchion.ops import Linear, Model, Part, costs


class PaddedWeights(StoredWeights):
    """`model` is as published. A Linear that asks for rows past its module's gets the last again.

    Zeros would not do: some models' logits are all far below zero.
    """

    def __init__(
        self, published: Tensors, model: Model, method: Method, quantization: str | None
    ) -> None:
        super().__init__(published, model, method, quantization)
        linears = costs.weights(model.trace.calls, Linear)
        self._outputs = {part.name: part.outputs for linear in linears for part in linear.parts}

    def format(self, linear: Linear) -> Format:
        return super().format(self._as_published(linear))

    def origin(self, linear: Linear) -> Hashable:
        return super().origin(self._as_published(linear))

    def slices(self, linear: Linear) -> Iterator[Slice]:
        return super().slices(self._as_published(linear))

    def bias(self, linear: Linear) -> Floats | None:
        return super().bias(self._as_published(linear))

    def _as_published(self, linear: Linear) -> Linear:
        parts = tuple(run for part in linear.parts for run in self._runs(part))
        whole = linear.selected_from and self._as_published(linear.selected_from)
        return replace(linear, parts=parts, selected_from=whole)

    def _runs(self, part: Part) -> Iterator[Part]:
        outputs, rows = self._outputs[part.name], part.rows
        if held := range(rows.start, min(rows.stop, outputs), rows.step):
            yield replace(part, outputs=outputs, rows=held)
        last = replace(part, outputs=outputs, rows=range(outputs - 1, outputs))
        yield from [last] * (len(rows) - len(held))
