"""What every way of storing a linear module has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stanchion.checkpoint.matrices import GROUP_UNIT, Format, Slice
from stanchion.checkpoint.source import Floats
from stanchion.checkpoint.tensors import Expected, Tensor, Tensors
from stanchion.types.errors import StartupError

ReadRows = Callable[[range], Slice]  # consecutive ones


@dataclass(frozen=True, slots=True)
class Module:
    """A linear module, whose tensors go by the last part of their names."""

    checkpoint: Tensors
    name: str
    outputs: int
    inputs: int
    transposed: bool

    def __getitem__(self, tensor: str) -> Tensor:
        return self.checkpoint[f"{self.name}.{tensor}"]

    def get(self, tensor: str) -> Tensor | None:
        return self.checkpoint.get(f"{self.name}.{tensor}")

    def refuse(self, tensor: str, fault: str) -> StartupError:
        return StartupError(f"the tensor {self.name}.{tensor} {fault}")


class Encoding(ABC):
    """How a module's weights lie in its tensors."""

    @abstractmethod
    def tensors(self, module: Module) -> dict[str, Expected]: ...

    @abstractmethod
    def format(self, inputs: int) -> Format: ...

    @abstractmethod
    def open(self, module: Module) -> ReadRows:
        """Reads what all rows need, once."""

    def order(self, module: Module) -> NDArray[np.int32] | None:
        """As in Slice."""
        return None

    def bias(self, module: Module) -> Floats | None:
        stored = module.get("bias")
        return stored.floats()[:, 0] if stored else None


def checked_group(group: int) -> int:
    """Configs write -1 for whole rows, which is 0 here."""
    if group != -1 and (group <= 0 or group % GROUP_UNIT):
        raise StartupError(f"a group_size of {group} is not supported; use 32, 64, 128 or -1")
    return max(0, group)


def count_groups(length: int, group: int) -> int:
    return -(-length // group) if group else 1
