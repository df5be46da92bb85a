"""AWQ and GPTQ: low-bit integers packed into 32-bit words, with a scale and zero per group."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion.models.config import ModelConfig
from stanchion.ops.formats import GROUP_UNIT, Format, Slice, to_float32, whole_row
from stanchion.ops.protocol import Part
from stanchion.types.errors import StartupError
from stanchion.worker.checkpoint import Checkpoint, Expected, cut_rows
from stanchion.worker.layouts.floats import Layout

WORDS = ("I32",)
AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


def unpack(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Adds a last axis that holds each word's fields, lowest first."""
    octets = np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, 4)
    if bits == 8:
        return octets
    fields = np.empty((*words.shape, 8), np.uint8)
    fields[..., 0::2], fields[..., 1::2] = octets & 15, octets >> 4
    return fields


class Packed(Layout):
    def __init__(self, checkpoint: Checkpoint, bits: int, group: int) -> None:
        super().__init__(checkpoint)
        if group != -1 and (group <= 0 or group % GROUP_UNIT):
            raise StartupError(f"a group_size of {group} is not supported; use 32, 64, 128 or -1")
        self._bits, self._group, self._per_word = bits, group, 32 // bits

    def holds(self, module: str) -> bool:
        return f"{module}.qweight" in self.checkpoint

    def format(self, part: Part, inputs: int) -> Format:
        group = whole_row(inputs) if self._group == -1 else self._group
        return Format("int4" if self._bits == 4 else "int8", group)

    def tensors(self, part: Part, inputs: int) -> dict[str, Expected]:
        groups = -(-inputs // self.format(part, inputs).group)
        return {
            "qzeros": Expected((groups, self._words(part.outputs)), WORDS),
            "scales": Expected((groups, part.outputs)),
            "bias": Expected((part.outputs,), required=False),  # AutoGPTQ always writes one
        }

    def _words(self, fields: int) -> int:
        return -(-fields // self._per_word)

    def _scales(self, part: Part) -> NDArray[np.float32]:
        scales = to_float32(self.checkpoint.read(f"{part.name}.scales", part.outputs)).T
        return scales.astype(np.float16).astype(np.float32) if self._bits == 4 else scales

    def _read_words(self, part: Part, tensor: str) -> NDArray[Any]:
        """A tensor that is packed along the outputs."""
        return self.checkpoint.read(f"{part.name}.{tensor}", self._words(part.outputs))


class Awq(Packed):
    method = "awq"

    def __init__(self, checkpoint: Checkpoint, settings: ModelConfig) -> None:
        settings.expect("bits", 4)
        settings.expect("w_bit", 4)
        settings.expect("zero_point", True)
        settings.expect("version", "gemm", "GEMM", "Gemm")
        settings.expect("format", "gemm", "GEMM", "Gemm")
        group = settings.get("group_size", int, settings.get("q_group_size", int, 128))
        super().__init__(checkpoint, 4, group)

    def tensors(self, part: Part, inputs: int) -> dict[str, Expected]:
        weights = Expected((inputs, self._words(part.outputs)), WORDS)
        return super().tensors(part, inputs) | {"qweight": weights}

    def slices(self, part: Part, inputs: int) -> Iterator[Slice]:
        weights, zeros = self._read_words(part, "qweight"), self._read_words(part, "qzeros")
        scales, format = self._scales(part), self.format(part, inputs)
        for rows in cut_rows(part.rows, inputs):
            own_scales = scales[rows.start : rows.stop]
            yield Slice(format, _awq_rows(weights, rows), own_scales, _awq_rows(zeros, rows))


def _awq_rows(words: NDArray[Any], rows: range) -> NDArray[np.uint8]:
    fields = unpack(words[:, rows.start // 8 : -(-rows.stop // 8)].T, 4)
    by_output = fields.transpose(0, 2, 1)[:, AWQ_NIBBLE_OF_COLUMN].reshape(-1, len(words))
    return by_output[rows.start % 8 :][: len(rows)]


class Gptq(Packed):
    method = "gptq"

    def __init__(self, checkpoint: Checkpoint, settings: ModelConfig) -> None:
        settings.expect("bits", 4, 8)
        for key in ("checkpoint_format", "format"):
            settings.expect(key, "gptq")
        settings.expect("is_marlin_format", False)
        settings.expect("dynamic", {})
        super().__init__(checkpoint, settings.size("bits"), settings.get("group_size", int, -1))

    def tensors(self, part: Part, inputs: int) -> dict[str, Expected]:
        return super().tensors(part, inputs) | {
            "qweight": Expected((self._words(inputs), part.outputs), WORDS),
            "g_idx": Expected((inputs,), WORDS, required=False),
        }

    def slices(self, part: Part, inputs: int) -> Iterator[Slice]:
        format, order = self.format(part, inputs), f"{part.name}.g_idx"
        in_order = np.arange(inputs) // format.group
        if order in self.checkpoint and (self.checkpoint.read(order)[:, 0] != in_order).any():
            raise StartupError(f"{order} reorders its groups (desc_act), which is not supported")
        weights = self.checkpoint.read(f"{part.name}.qweight", part.outputs)
        stored = unpack(self._read_words(part, "qzeros"), self._bits)
        # Zeros are stored one too low.
        zeros, scales = stored.reshape(len(stored), -1).T + np.uint8(1), self._scales(part)
        for rows in cut_rows(part.rows, inputs):
            own = slice(rows.start, rows.stop)
            values = unpack(weights[:, own].T, self._bits).reshape(len(rows), -1)
            yield Slice(format, values[:, :inputs], scales[own], zeros[own])
