"""Qwen3-VL and Qwen3.5: the whole image, at nearly its own size."""

import math
from collections.abc import Mapping
from typing import Any

from stanchion.models.towers.tower import COLUMN, ROW, Layout, Size, Tower, by_channel, dense
from stanchion.ops import GELU_ERF, Columns, Value, Vector, join
from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError, StartupError

NAME = "model.visual"
WIDEST_RATIO = 200
CPU_PIXELS = 1 << 19  # a little under what Gemma 4 takes by default
# The older keys for the least and the greatest area, and the keys in `size` that they overrule.
AREAS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class Qwen3VlTower(Tower):
    renames = {"depth": "num_hidden_layers", "num_heads": "num_attention_heads"}
    defaults = {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "patch_size": 16,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
        "rope_theta": 1e4,
    }
    processor_defaults = {
        "resample": 3,
        "image_mean": 0.5,
        "image_std": 0.5,
        "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24},
    }
    options = frozenset({"do_resize", "size", *AREAS})
    spelling = {
        "vision_start_token_id": 151652,
        "image_token_id": 151655,
        "vision_end_token_id": 151653,
    }
    has_coordinates = True

    @classmethod
    def overridden(
        cls, processor: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> dict[str, Any]:
        if overrides.get("size") is not None:
            processor = {k: v for k, v in processor.items() if k not in AREAS}
        return super().overridden(processor, overrides)

    def cpu_settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        most = max(CPU_PIXELS, self._least)
        is_chosen = overrides.get("max_pixels") or overrides.get("size")
        return {} if is_chosen or self._most <= most else {"max_pixels": most}

    def configure(self) -> None:
        self.merge = self.config.size("spatial_merge_size", 2)
        self.taps = self.tapped_layers()
        self._least, self._most = (
            checks.integer(older, self.processor.get(older) or self.edge("size", key), 1, 2**30)
            for older, key in AREAS.items()
        )
        # Rounding may take a small or narrow image past either bound.
        token_area = (self.patch_size * self.merge) ** 2
        least, most = self._least / token_area, self._most / token_area
        grown, narrow = least + math.sqrt(least * (WIDEST_RATIO + 3)) + 1, most * WIDEST_RATIO
        self.most_tokens = int(max(most, grown, math.sqrt(narrow)))
        cells = self.config.size("num_position_embeddings")
        if math.isqrt(cells) ** 2 != cells:
            raise StartupError("config.json: num_position_embeddings must be a square")
        self.positions = Vector.of(f"{NAME}.pos_embed.weight", cells, self.width)

    def tapped_layers(self) -> list[int]:
        listed = self.config.get("deepstack_visual_indexes", list)
        return [index for index in range(self.config.size("num_hidden_layers")) if index in listed]

    def layout(self, size: Size) -> Layout:
        if max(size) / min(size) > WIDEST_RATIO:
            raise InvalidRequestError(f"one side is over {WIDEST_RATIO} times the other")
        side, area = self.patch_size * self.merge, size.width * size.height
        grid = [round(edge / side) for edge in size]
        if math.prod(grid) * side**2 > self._most:
            shrink = math.sqrt(area / self._most)
            grid = [max(1, math.floor(edge / shrink / side)) for edge in size]
        elif math.prod(grid) * side**2 < self._least:
            stretch = math.sqrt(self._least / area)
            grid = [math.ceil(edge * stretch / side) for edge in size]
        return [self.whole(size, Size(grid[0] * side, grid[1] * side))]

    def encode(self, pixels: Value, positions: Value) -> Value:
        frames = by_channel(pixels, self.config.size("temporal_patch_size", 2))
        x, tapped = dense(frames, f"{NAME}.patch_embed.proj", self.width, positions), []
        for index in range(self.config.size("num_hidden_layers")):
            x = self.layer(x, f"{NAME}.blocks.{index}")
            tapped += [x] if index in self.taps else []
        x = self.layer_norm(x, f"{NAME}.merger.norm")
        return join(x, *tapped) if tapped else x

    def layer(self, x: Value, name: str) -> Value:
        width, size = self.width, self.width // self.heads
        qkv = dense(self.layer_norm(x, f"{name}.norm1"), f"{name}.attn.qkv", 3 * width)
        mixed = self.attention(size, size**-0.5, self.axial_rope(size, ROW, COLUMN))(qkv)
        x = dense(mixed, f"{name}.attn.proj", width, x)
        normed = self.layer_norm(x, f"{name}.norm2")
        inner, activation = self.config.size("intermediate_size"), self.activation("hidden_act")
        fed = dense(normed, f"{name}.mlp.linear_fc1", inner, activation=activation)
        return dense(fed, f"{name}.mlp.linear_fc2", width, x)

    def project(self, patches: Value) -> Value:
        def stream(index: int) -> Value:
            starts = range(index * self.width, patches.width, self.encoder.output.width)
            return Columns(tuple(range(start, start + self.width) for start in starts))(patches)

        outputs = [self._merged(stream(0), f"{NAME}.merger")]
        for index in range(len(self.taps)):
            name = f"{NAME}.deepstack_merger_list.{index}"
            outputs.append(self._merged(self.layer_norm(stream(1 + index), f"{name}.norm"), name))
        return join(*outputs) if self.taps else outputs[0]

    def _merged(self, x: Value, name: str) -> Value:
        inner = dense(x, f"{name}.linear_fc1", x.width, activation=GELU_ERF)
        return dense(inner, f"{name}.linear_fc2", self.text_width)


class Qwen35Tower(Qwen3VlTower):
    spelling = {
        "vision_start_token_id": 248053,
        "image_token_id": 248056,
        "vision_end_token_id": 248054,
    }

    def tapped_layers(self) -> list[int]:
        return []
