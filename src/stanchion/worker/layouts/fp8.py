"""FP8 with a scale for each block of rows and columns, as DeepSeek-V3 is published."""

from collections.abc import Iterator

import numpy as np

from stanchion.models.config import ModelConfig
from stanchion.ops.formats import GROUP_UNIT, Format, Slice, to_float32
from stanchion.ops.protocol import Part
from stanchion.types.errors import StartupError
from stanchion.worker.checkpoint import Checkpoint, Expected, cut_rows
from stanchion.worker.layouts.floats import Layout


class BlockFp8(Layout):
    method = "fp8"

    def __init__(self, checkpoint: Checkpoint, settings: ModelConfig) -> None:
        super().__init__(checkpoint)
        settings.expect("fmt", "e4m3")
        settings.expect("activation_scheme", "dynamic")
        block = settings.get("weight_block_size", list, [])
        if (
            len(block) != 2
            or not all(type(n) is int and n > 0 for n in block)
            or block[1] % GROUP_UNIT
        ):
            raise StartupError(f"FP8 with a weight_block_size of {block or None} is not supported")
        self._height, self._group = block

    def holds(self, module: str) -> bool:
        return f"{module}.weight_scale_inv" in self.checkpoint

    def format(self, part: Part, inputs: int) -> Format:
        return Format("fp8", self._group)

    def tensors(self, part: Part, inputs: int) -> dict[str, Expected]:
        grid = -(-part.outputs // self._height), -(-inputs // self._group)
        weight = Expected((part.outputs, inputs), ("F8_E4M3",))
        return {"weight": weight, "weight_scale_inv": Expected(grid)}

    def slices(self, part: Part, inputs: int) -> Iterator[Slice]:
        # Despite its name, the scale multiplies.
        grid = self.checkpoint.read(f"{part.name}.weight_scale_inv", -(-inputs // self._group))
        for rows in cut_rows(part.rows, inputs):
            values = self.checkpoint.read(f"{part.name}.weight", inputs, rows)
            if (values & 127).max() == 127:  # the kernels would read it as 480
                raise StartupError(f"the tensor {part.name}.weight holds NaN")
            scales = to_float32(grid[np.arange(rows.start, rows.stop) // self._height])
            yield Slice(self.format(part, inputs), values, scales, np.zeros_like(scales, np.uint8))
