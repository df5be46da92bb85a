"""Integers packed into 32-bit words, with a scale and a zero for each group of inputs."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stanchion.checkpoint.formats.encoding import Encoding, Module, ReadRows, count_groups
from stanchion.checkpoint.matrices import Format, Slice, whole_row
from stanchion.checkpoint.source import Floats
from stanchion.checkpoint.tensors import Expected

Levels = NDArray[np.uint8]

WORDS = ("I32",)
AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


def unpack(words: NDArray[Any], bits: int) -> Levels:
    """The fields of each row, lowest first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    fields = np.empty((len(octets), 2 * octets.shape[1]), np.uint8)
    fields[:, 0::2], fields[:, 1::2] = octets & 15, octets >> 4
    return fields


@dataclass(frozen=True)
class Packed(Encoding):
    bits: int
    group: int  # 0 for whole rows

    group_index: ClassVar[str] = "g_idx"  # the tensor that names each input's group

    def format(self, inputs: int) -> Format:
        return Format("int4" if self.bits == 4 else "int8", self.group or whole_row(inputs))

    def order(self, module: Module) -> NDArray[np.int32] | None:
        """Sorts the inputs by group, where they were quantised in order of importance."""
        if not (stored := module.get(self.group_index)):
            return None
        groups = stored.read()[:, 0]
        in_order = np.arange(module.inputs) // (self.group or module.inputs)
        if (groups == in_order).all() or (groups == -1).all():
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if (groups[order] != in_order).any():
            raise module.refuse(self.group_index, "does not form groups of the config's size")
        return order

    def open(self, module: Module) -> ReadRows:
        format, order = self.format(module.inputs), self.order(module)
        words, (scales, zeros) = self._words(module), self._groups(module)
        if self.bits == 4:
            scales = scales.astype(np.float16).astype(np.float32)

        def read(rows: range) -> Slice:
            own, levels = slice(rows.start, rows.stop), self._levels(words, rows)
            values = levels[:, : module.inputs] if order is None else levels.take(order, axis=1)
            return Slice(format, values, scales[own], zeros[own], order=order)

        return read

    @abstractmethod
    def _words(self, module: Module) -> NDArray[Any]:
        """The packed weights, with the outputs along the first axis."""

    @abstractmethod
    def _groups(self, module: Module) -> tuple[Floats, Levels]:
        """The scales and the zeros, as [outputs, groups]."""

    def _levels(self, words: NDArray[Any], rows: range) -> Levels:
        return unpack(words[rows.start : rows.stop], self.bits)

    def _count_words(self, fields: int) -> int:
        return -(-fields * self.bits // 32)


class Gptq(Packed):
    def tensors(self, module: Module) -> dict[str, Expected]:
        groups = count_groups(module.inputs, self.group)
        return {
            "qweight": Expected((self._count_words(module.inputs), module.outputs), WORDS),
            "qzeros": Expected((groups, self._count_words(module.outputs)), WORDS),
            "scales": Expected((groups, module.outputs)),
            "g_idx": Expected((module.inputs,), WORDS, required=False),
            "bias": Expected((module.outputs,), required=False),  # AutoGPTQ always writes one
        }

    def _words(self, module: Module) -> NDArray[Any]:
        return module["qweight"].read(module.outputs).T

    def _groups(self, module: Module) -> tuple[Floats, Levels]:
        zeros = unpack(module["qzeros"].read(self._count_words(module.outputs)), self.bits).T
        return module["scales"].floats(module.outputs).T, zeros + np.uint8(1)  # stored one too low


class Awq(Packed):
    """Both weights and zeros are packed along the outputs, and shuffled within a word."""

    def tensors(self, module: Module) -> dict[str, Expected]:
        groups, words = count_groups(module.inputs, self.group), self._count_words(module.outputs)
        return {
            "qweight": Expected((module.inputs, words), WORDS),
            "qzeros": Expected((groups, words), WORDS),
            "scales": Expected((groups, module.outputs)),
            "bias": Expected((module.outputs,), required=False),
        }

    def _words(self, module: Module, tensor: str = "qweight") -> NDArray[Any]:
        return module[tensor].read(self._count_words(module.outputs)).T

    def _groups(self, module: Module) -> tuple[Floats, Levels]:
        zeros = self._levels(self._words(module, "qzeros"), range(module.outputs))
        return module["scales"].floats(module.outputs).T, zeros

    def _levels(self, words: NDArray[Any], rows: range) -> Levels:
        width = words.shape[1]
        fields = unpack(words[rows.start // 8 : -(-rows.stop // 8)], 4).reshape(-1, width, 8)
        by_output = fields.transpose(0, 2, 1)[:, AWQ_NIBBLE_OF_COLUMN].reshape(-1, width)
        return by_output[rows.start % 8 :][: len(rows)]


@dataclass(frozen=True)
class PackQuantized(Packed):
    """compressed-tensors' form. Values and zeros are signed, with half the range added."""

    symmetric: bool

    group_index = "weight_g_idx"

    def tensors(self, module: Module) -> dict[str, Expected]:
        groups = count_groups(module.inputs, self.group)
        tensors = {
            "weight_packed": Expected((module.outputs, self._count_words(module.inputs)), WORDS),
            "weight_scale": Expected((module.outputs, groups)),
            "weight_shape": Expected((2,), ("I32", "I64"), required=False),
            "weight_g_idx": Expected((module.inputs,), WORDS, required=False),
        }
        zeros = Expected((self._count_words(module.outputs), groups), WORDS)
        return tensors if self.symmetric else tensors | {"weight_zero_point": zeros}

    def _words(self, module: Module) -> NDArray[Any]:
        return module["weight_packed"].read(self._count_words(module.inputs))

    def _groups(self, module: Module) -> tuple[Floats, Levels]:
        groups = count_groups(module.inputs, self.group)
        scales = module["weight_scale"].floats(groups)
        if self.symmetric:
            return scales, np.full(scales.shape, 1 << self.bits - 1, np.uint8)
        return scales, unpack(module["weight_zero_point"].read(groups).T, self.bits).T
