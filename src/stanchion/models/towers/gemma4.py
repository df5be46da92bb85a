"""Gemma 4: the whole image, resized to a budget of tokens, each the mean of nine patches."""

import math
from dataclasses import replace
from functools import reduce

from stanchion.models.towers.tower import COLUMN, ROW, Layout, Size, Tower, apart, dense
from stanchion.ops import SIGMOID, Columns, Norm, Scale, Value, Vector, add, join, multiply
from stanchion.ops.clamp import Clamp
from stanchion.ops.ranges import consecutive
from stanchion.types import checks

NAME = "model.vision_tower"
SEES_AHEAD = "use_bidirectional_attention"
BUDGETS = 70, 140, 280, 560, 1120


class Gemma4Tower(Tower):
    defaults = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "head_dim": 64,
        "patch_size": 16,
        "rope_theta": 100.0,
    }
    processor_defaults = {
        "resample": 3,
        "do_normalize": False,
        "image_mean": 0,
        "image_std": 1,
        "max_soft_tokens": 280,
    }
    options = frozenset({"max_soft_tokens"})
    spelling = {"image_token_id": 258880}

    def configure(self) -> None:
        self.merge = self.config.size("pooling_kernel_size", 3)
        self.most_tokens = checks.integer("max_soft_tokens", self.processor["max_soft_tokens"])
        if self.most_tokens not in BUDGETS:
            raise checks.refuse("max_soft_tokens", f"one of {BUDGETS}", self.most_tokens)
        self.stand_in = self.text.get("pad_token_id", int, 0)
        self.is_joined = SEES_AHEAD in self.text and self.text.get(SEES_AHEAD, str) == "vision"
        self._epsilon = self.config.number("rms_norm_eps", 1e-6)
        cells = self.config.size("position_embedding_size", 10240)
        table = f"{NAME}.patch_embedder.position_embedding_table"
        self.positions = Vector.of(table, 2, cells, self.width)

    @property
    def normalisation(self) -> tuple[list[float], list[float]]:
        """The tower itself takes them on from [0, 1] to [-1, 1]."""
        factors, offsets = super().normalisation
        return [2 * factor for factor in factors], [2 * offset - 1 for offset in offsets]

    def layout(self, size: Size) -> Layout:
        side = self.patch_size * self.merge
        factor = math.sqrt(self.most_tokens * side**2 / (size.width * size.height))
        grid = [math.floor(factor * edge / side) for edge in size]
        if 0 in grid:
            grid = [min(max(size) // min(size), self.most_tokens) if each else 1 for each in grid]
        opener = self.wrapper.get("boi_token_id", int, 255999)
        closer = self.wrapper.get("eoi_token_id", int, 258882)
        return [opener, self.whole(size, Size(grid[0] * side, grid[1] * side)), closer]

    def encode(self, pixels: Value, positions: Value) -> Value:
        x = dense(pixels, f"{NAME}.patch_embedder.input_proj", self.width, positions, bias=False)
        for index in range(self.config.size("num_hidden_layers")):
            x = self.layer(x, f"{NAME}.encoder.layers.{index}")
        return x

    def layer(self, x: Value, name: str) -> Value:
        def normed(x: Value, module: str) -> Value:
            return Norm(f"{name}.{module}_layernorm", self.width, self._epsilon)(x)

        x = add(x, normed(self.attend(normed(x, "input"), f"{name}.self_attn"), "post_attention"))
        inner, entering = self.config.size("intermediate_size"), normed(x, "pre_feedforward")
        gate = self.linear(entering, f"{name}.mlp.gate_proj", inner)
        gate = Scale(activation=self.activation("hidden_activation"))(gate)
        gated = multiply(gate, self.linear(entering, f"{name}.mlp.up_proj", inner))
        fed = self.linear(gated, f"{name}.mlp.down_proj", self.width)
        return add(x, normed(fed, "post_feedforward"))

    def attend(self, x: Value, name: str) -> Value:
        size = self.config.size("head_dim")
        plain = self.attention(size, 1.0, self.axial_rope(size, COLUMN, ROW))

        def heads(letter: str, count: int) -> Value:
            """Each half of a head is rotated apart, so its middle quarters change places."""
            projected = self.linear(x, f"{name}.{letter}_proj", count * size)
            normed = Norm(f"{name}.{letter}_norm", size, self._epsilon)(projected)
            quarters = consecutive(*[size // 4] * (4 * count))
            order = (4 * head + quarter for head in range(count) for quarter in (0, 2, 1, 3))
            return Columns(tuple(quarters[index] for index in order))(normed)

        values = self.linear(x, f"{name}.v_proj", plain.kv_heads * size)
        qkv = join(heads("q", plain.heads), heads("k", plain.kv_heads), values)
        mixed = replace(plain, value_norm=Norm(None, size, self._epsilon))(qkv)
        return self.linear(mixed, f"{name}.o_proj", self.width)

    def linear(self, x: Value, name: str, outputs: int) -> Value:
        def clipped(x: Value, end: str) -> Value:
            if not self.config.get("use_clipped_linears", bool, False):
                return x
            return Clamp(Vector.of(f"{name}.{end}_min", 1), Vector.of(f"{name}.{end}_max", 1))(x)

        return clipped(dense(clipped(x, "input"), f"{name}.linear", outputs, bias=False), "output")

    def project(self, patches: Value) -> Value:
        """transformers multiplies the mean by the root of the width, which overflows float16.

        A norm follows, so the bias and the epsilon are divided instead.
        """
        count = self.merge**2
        x = reduce(add, apart(Scale(1 / count)(patches), *[self.width] * count))
        if self.config.get("standardize", bool, False):
            bias, scale = (Vector.of(f"{NAME}.std_{end}", self.width) for end in ("bias", "scale"))
            halves = Scale(0.0, activation=SIGMOID)(x)  # a constant row, to carry the bias
            x = Scale(weight=scale)(add(x, Scale(-2 * self.width**-0.5, bias)(halves)))
        normed = Norm(None, self.width, self._epsilon / self.width)(x)
        return dense(normed, "model.embed_vision.embedding_projection", self.text_width, bias=False)
