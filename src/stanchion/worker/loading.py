"""Opens a model's folder: checks its tensors against its config, and serves them to a back end."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stanchion.folder import read_json
from stanchion.models import build_model
from stanchion.ops.backend import Vector
from stanchion.ops.census import Census
from stanchion.ops.formats import FLOAT32, Format, Slice
from stanchion.ops.protocol import Linear, Model, Norm, Part
from stanchion.types.errors import StartupError
from stanchion.worker import quantise
from stanchion.worker.checkpoint import Checkpoint, Expected
from stanchion.worker.layouts import recognise
from stanchion.worker.layouts.floats import Layout

BITS_AT_LOAD = {"int8": 8, "int4": 4}
# vLLM names its kernels in --quantization too.
METHOD_ALIASES = {"awq_marlin": "awq", "gptq_marlin": "gptq"}


def open_model(folder: Path, quantization: str | None) -> tuple[Model, "StoredWeights"]:
    config, checkpoint = read_json(folder / "config.json"), Checkpoint(folder)
    head, embedding = "lm_head.weight", "model.embed_tokens.weight"
    # As in transformers, a stored head that differs from the embedding overrules the config.
    if config.get("tie_word_embeddings") and head in checkpoint and embedding in checkpoint:
        config["tie_word_embeddings"] = checkpoint.equal(head, embedding)
    model, layout = build_model(config), recognise(folder, config, checkpoint)
    weights = StoredWeights(layout, bits_to_quantise(quantization, layout.method))
    checkpoint.check(weights.expected(Census(model)), model.ignores)
    return model, weights


def bits_to_quantise(asked: str | None, stored: str | None) -> int | None:
    if asked is None or METHOD_ALIASES.get(asked, asked) == stored:
        return None
    if stored is not None:
        raise StartupError(f"--quantization is {asked}, but the checkpoint is already {stored}")
    if asked not in BITS_AT_LOAD:
        raise StartupError(
            f"--quantization is {asked}, but the checkpoint is not quantised; "
            f"only {' and '.join(BITS_AT_LOAD)} can be applied at load"
        )
    return BITS_AT_LOAD[asked]


class StoredWeights:
    """The WeightSource for a checkpoint."""

    def __init__(self, layout: Layout, bits_at_load: int | None) -> None:
        self._quantised, self._floats = layout, Layout(layout.checkpoint)
        self._bits = bits_at_load

    def _layout(self, part: Part) -> Layout:
        return self._quantised if self._quantised.holds(part.name) else self._floats

    def expected(self, census: Census) -> dict[str, Expected]:
        expected = {name: Expected((length,)) for name, length in census.vectors.items()}
        adds_biases = self._quantised.adds_biases
        for norm in census.norms:
            expected[f"{norm.name}.weight"] = Expected((norm.width,))
            if adds_biases:
                expected[f"{norm.name}.bias"] = Expected((norm.width,), required=False)
        for linear in census.modules():
            for part in linear.parts:
                tensors = self._layout(part).tensors(part, linear.inputs)
                if linear.bias or adds_biases:
                    is_needed = linear.bias and "quant_bias" not in tensors
                    tensors["bias"] = Expected((part.outputs,), required=is_needed)
                expected |= {f"{part.name}.{name}": tensor for name, tensor in tensors.items()}
        return expected

    def format(self, linear: Linear) -> Format:
        if (
            self._bits is not None
            and (bits := max(self._bits, linear.min_bits)) in quantise.FORMATS
        ):
            return quantise.FORMATS[bits]
        stored = {self._layout(part).format(part, linear.inputs) for part in linear.parts}
        return stored.pop() if len(stored) == 1 else FLOAT32

    def slices(self, linear: Linear) -> Iterator[Slice]:
        format = self.format(linear)
        for part in linear.parts:
            for rows in self._layout(part).slices(part, linear.inputs):
                if rows.format == format:
                    yield rows
                elif format == FLOAT32:
                    yield Slice.of_floats(rows.to_float32())
                else:
                    yield quantise.quantise(rows.to_float32(), format)

    def bias(self, linear: Linear) -> Vector | None:
        biases = [self._layout(part).bias(part, linear.inputs) for part in linear.parts]
        if all(bias is None for bias in biases):
            return None
        pairs = zip(linear.parts, biases, strict=True)
        return np.concatenate(
            [np.zeros(len(p.rows), np.float32) if b is None else b for p, b in pairs]
        )

    def norm(self, norm: Norm) -> tuple[Vector, Vector | None]:
        bias = f"{norm.name}.bias"
        has_bias = bias in self._floats.checkpoint
        return self.vector(f"{norm.name}.weight"), self.vector(bias) if has_bias else None

    def vector(self, name: str) -> Vector:
        return self._floats.vector(name)
