"""Gemma 4: wider full layers than Gemma 3, and perhaps shared caches, layer inputs or experts."""

import math
import re
from dataclasses import replace
from functools import cached_property

from stanchion.models import attention, mlp
from stanchion.models.config import ModelConfig
from stanchion.models.gemma3 import Gemma3
from stanchion.models.rope import FULL, SLIDING
from stanchion.ops import (
    GELU,
    Columns,
    Embed,
    Linear,
    Norm,
    Router,
    Scale,
    ScoreScale,
    Value,
    Vector,
    add,
    multiply,
    project,
)
from stanchion.types.errors import StartupError


class Gemma4(Gemma3):
    defaults = {
        **Gemma3.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25},
        },
    }
    norm_offset = 0.0
    rotates_in_part = True
    overflows_float16 = False

    @cached_property
    def layer_types(self) -> list[str]:
        return [*super().layer_types[:-1], FULL]

    @property
    def storing_layers(self) -> int:
        """Each later one reads the cache of the last of these that is of its type."""
        return self.layer_count - self.config.get("num_kv_shared_layers", int, 0)

    def before_layers(self, tokens: Value, x: Value) -> None:
        width = self.config.get("hidden_size_per_layer_input", int, 0)
        self._layer_inputs = self.layer_inputs(tokens, x, width) if width > 0 else []

    def layer_inputs(self, tokens: Value, x: Value, width: int) -> list[Value]:
        """A second stream, of which each layer takes a slice."""
        rows, total = (
            self.config.size("vocab_size_per_layer_input", 262144),
            self.layer_count * width,
        )
        if rows < self.vocab_size:
            raise StartupError("config.json: vocab_size_per_layer_input is below vocab_size")
        table = Linear.of({"model.embed_tokens_per_layer": rows}, total, min_bits=8)
        projected = Scale(x.width**-0.5)(project(x, "model.per_layer_model_projection", total))
        normed = self.norm("model.per_layer_projection_norm", width)(projected)
        inputs = Scale(0.5**0.5)(add(normed, Scale(math.sqrt(width))(Embed(table)(tokens))))
        return [Columns((range(at, at + width),))(inputs) for at in range(0, total, width)]

    def layer(self, x: Value, index: int, name: str) -> Value:
        x = super().layer(x, index, name)
        if self._layer_inputs:
            own = self._layer_inputs[index]
            gate = project(x, f"{name}.per_layer_input_gate", own.width, activation=GELU)
            projected = project(multiply(gate, own), f"{name}.per_layer_projection", x.width)
            x = add(x, self.normed(projected, f"{name}.post_per_layer_input_norm"))
        return Scale(weight=Vector.of(f"{name}.layer_scalar", 1))(x)

    def mix(self, x: Value, index: int, name: str) -> Value:
        config, window = self._layer_config(index), self.window(index)
        own = attention.with_head_norms(attention.grouped(config, name, window), self.norm)
        own = replace(own, scale=ScoreScale(1.0), joins=bool(window and self.longest_joined))
        qkv = attention.qkv(own, x.width, config.get("attention_bias", bool, False))
        query, key, value = qkv.parts
        if index >= self.storing_layers:
            reader = replace(own, name=self._cache_name(index), key_norm=None, stores=False)
            return reader(replace(qkv, parts=(query,))(x))
        if not window and config.get("attention_k_eq_v", bool, False):
            value = key
        storer = replace(own, value_norm=Norm(None, own.head_size, self.epsilon))
        return storer(replace(qkv, parts=(query, key, value))(x))

    def _layer_config(self, index: int) -> ModelConfig:
        config = self.config
        if "per_layer_config" in config:
            layers = config.get("per_layer_config", dict)
            own = ModelConfig({key.lstrip("0"): value for key, value in layers.items()})
            return config.overlaid(own.get(str(index).lstrip("0"), dict, {}))
        if self.window(index):
            return config
        if config.get("attention_k_eq_v", bool, False):
            config = config.renamed({"num_global_key_value_heads": "num_key_value_heads"})
        return config.overlaid({"head_dim": config.size("global_head_dim", 512)})

    def _cache_name(self, index: int) -> str:
        alike = [i for i in range(self.storing_layers) if self.window(i) == self.window(index)]
        if not alike:
            raise StartupError(f"config.json: num_kv_shared_layers leaves layer {index} no cache")
        return f"{self.layers_name}.{alike[-1]}.self_attn"

    def inner_size(self, index: int) -> int:
        is_double = self.config.get("use_double_wide_mlp", bool, False)
        return super().inner_size(index) * (2 if is_double and index >= self.storing_layers else 1)

    def feed_forward(self, x: Value, index: int, name: str) -> Value:
        config, dense = self.config, super().feed_forward(x, index, name)
        if not config.get("enable_moe_block", bool, False):
            return dense
        count, inner = config.size("num_experts"), config.size("moe_intermediate_size")
        scales = Vector.of(f"{name}.router.per_expert_scale", count)
        router = Router(count, config.size("top_k_experts"), normalise=True, expert_scales=scales)
        scale = Scale(x.width**-0.5, Vector.of(f"{name}.router.scale", x.width))
        routes = mlp.route(
            scale(Norm(None, x.width, self.epsilon)(x)), f"{name}.router.proj", router
        )
        experts = [mlp.gated(f"{name}.experts.{i}", x.width, inner, GELU) for i in range(count)]
        routed = mlp.mix(self.normed(x, f"{name}.pre_feedforward_layernorm_2"), routes, experts)
        return add(
            self.normed(dense, f"{name}.post_feedforward_layernorm_1"),
            self.normed(routed, f"{name}.post_feedforward_layernorm_2"),
        )

    def ignores(self, tensor: str) -> bool:
        unused = re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_", tensor)
        return bool(unused and int(unused[1]) >= self.storing_layers) or super().ignores(tensor)


class Gemma4Unified(Gemma4):
    defaults = {**Gemma4.defaults, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
