"""Idefics3 and SmolVLM: SigLIP on square tiles, and on the whole image shrunk to one more."""

import math

from stanchion.models.towers.tower import Layout, Size, Tile, Tower, by_channel, dense
from stanchion.ops import Linear, Value, Vector
from stanchion.types.errors import StartupError

NAME = "model.vision_model"
FENCE = "<fake_token_around_image>"
LONGEST_EDGE = 4096  # whatever the settings


class Idefics3Tower(Tower):
    defaults = {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "image_size": 224,
        "patch_size": 32,
    }
    processor_defaults = {"resample": 1, "image_mean": 0.5, "image_std": 0.5}
    options = frozenset({"do_image_splitting", "do_resize", "size"})
    spelling = {"image_token_id": 128257}

    def configure(self) -> None:
        self.merge, self._side = (
            self.wrapper.size("scale_factor", 2),
            self.config.size("image_size"),
        )
        self.processor.setdefault("size", {"longest_edge": 4 * self._side})
        self.processor.setdefault("max_image_size", {"longest_edge": self._side})
        self._longest = self.edge("size", "longest_edge")
        self._splits, self._resizes = self.switch("do_image_splitting"), self.switch("do_resize")
        patches = self._side // self.patch_size
        if self.edge("max_image_size", "longest_edge") != self._side or patches % self.merge:
            raise StartupError("max_image_size and scale_factor do not fit the tower's image_size")
        self.most_tokens = (patches // self.merge) ** 2
        table = f"{NAME}.embeddings.position_embedding.weight"
        self.positions = Vector.of(table, patches**2, self.width)

    def layout(self, size: Size) -> Layout:
        side, square = self._side, Size(self._side, self._side)
        steps = [size]
        if self._resizes:
            steps = [_with_longest(size, self._longest, even=True)]
            if self._longest >= LONGEST_EDGE:
                steps = [_with_longest(steps[0], LONGEST_EDGE)]
        parts: list[str | Tile] = []
        if self._splits:
            longest = math.ceil(max(steps[0]) / side) * side
            columns, rows = (math.ceil(edge / side) for edge in _with_longest(steps[0], longest))
            steps.append(Size(columns * side, rows * side))
            for row in range(rows if rows * columns > 1 else 0):
                for column in range(columns):
                    tile = Tile(tuple(steps), square, column * side, row * side)
                    parts += [f"{FENCE}<row_{row + 1}_col_{column + 1}>", tile]
                parts.append("\n\n" if row == rows - 1 else "\n")
        return [*parts, f"{FENCE}<global-img>", Tile((*steps, square), square), FENCE]

    def encode(self, pixels: Value, positions: Value) -> Value:
        x = dense(by_channel(pixels), f"{NAME}.embeddings.patch_embedding", self.width, positions)
        for index in range(self.config.size("num_hidden_layers")):
            x = self.layer(x, f"{NAME}.encoder.layers.{index}")
        return self.layer_norm(x, f"{NAME}.post_layernorm")

    def layer(self, x: Value, name: str) -> Value:
        width, size = self.width, self.width // self.heads
        modules = {f"{name}.self_attn.{letter}_proj": width for letter in "qkv"}
        qkv = Linear.of(modules, width, bias=True, min_bits=16)
        mixed = self.attention(size, size**-0.5)(qkv(self.layer_norm(x, f"{name}.layer_norm1")))
        x = dense(mixed, f"{name}.self_attn.out_proj", width, x)
        normed = self.layer_norm(x, f"{name}.layer_norm2")
        inner, activation = self.config.size("intermediate_size"), self.activation("hidden_act")
        fed = dense(normed, f"{name}.mlp.fc1", inner, activation=activation)
        return dense(fed, f"{name}.mlp.fc2", width, x)

    def project(self, patches: Value) -> Value:
        module = "model.connector.modality_projection.proj"
        return dense(patches, module, self.text_width, bias=False)


def _with_longest(size: Size, longest: int, even: bool = False) -> Size:
    """In floats, and in the processor's order, since that decides how the other edge rounds."""
    ratio = size.width / size.height
    other = int(longest / ratio) if ratio >= 1 else int(longest * ratio)
    other = max(1, other + other % 2 * even)
    return Size(longest, other) if ratio >= 1 else Size(other, longest)
