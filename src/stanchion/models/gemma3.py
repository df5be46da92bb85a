"""Gemma 3: mostly sliding layers, with a norm after each sublayer as well as before it."""

import math
from dataclasses import replace
from functools import cached_property

from stanchion.models import attention, mlp
from stanchion.models.config import ModelConfig
from stanchion.models.decoder import Decoder
from stanchion.models.rope import FULL, SLIDING
from stanchion.ops import GELU, Activation, Scale, ScoreScale, Value, add, project


class Gemma3(Decoder):
    # Its multimodal checkpoints state only what differs from these.
    defaults = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "rope_theta": 1e6,
    }
    norm_offset = 1.0
    overflows_float16 = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.max_length = self.config.size("max_position_embeddings")  # it is already stretched

    @cached_property
    def layer_types(self) -> list[str]:
        period = self.config.size("sliding_window_pattern", 6)
        implied = [SLIDING if (index + 1) % period else FULL for index in range(self.layer_count)]
        return self.config.each_layer("layer_types", (FULL, SLIDING), implied)

    def window(self, index: int) -> int | None:
        return self.config.size("sliding_window") if self.layer_types[index] == SLIDING else None

    def embed(self, tokens: Value) -> Value:
        self.config.expect("hidden_activation", "gelu_pytorch_tanh")
        self.config.expect("attn_logit_softcapping")
        self.config.expect("use_bidirectional_attention", False, "vision")
        return Scale(math.sqrt(self.hidden_size))(super().embed(tokens))

    def layer(self, x: Value, index: int, name: str) -> Value:
        mixed = self.mix(self.normed(x, f"{name}.input_layernorm"), index, f"{name}.self_attn")
        bias = self.config.get("attention_bias", bool, False)
        attended = project(mixed, f"{name}.self_attn.o_proj", x.width, bias=bias)
        x = add(x, self.normed(attended, f"{name}.post_attention_layernorm"))
        fed = self.feed_forward(x.start_block(), index, name)
        return add(x, self.normed(fed, f"{name}.post_feedforward_layernorm"))

    def mix(self, x: Value, index: int, name: str) -> Value:
        """Attention, up to its output projection."""
        config, window = self.config, self.window(index)
        if window:  # the older keys speak of the full layers, but for this one
            local = config.number("rope_local_base_freq", 1e4)
            config = config.overlaid({"rope_theta": local, "rope_scaling": {}})
        normed = attention.with_head_norms(attention.grouped(config, name, window), self.norm)
        scaled = replace(normed, scale=ScoreScale(config.number("query_pre_attn_scalar") ** -0.5))
        return scaled(attention.qkv(scaled, x.width, config.get("attention_bias", bool, False))(x))

    def feed_forward(self, x: Value, index: int, name: str) -> Value:
        dense = mlp.gated(f"{name}.mlp", x.width, self.inner_size(index), GELU)
        return dense(self.normed(x, f"{name}.pre_feedforward_layernorm"))

    def inner_size(self, index: int) -> int:
        return self.config.size("intermediate_size")

    def logits(self, x: Value) -> Value:
        logits = super().logits(x)
        if "final_logit_softcapping" not in self.config:
            return logits
        limit = self.config.number("final_logit_softcapping")
        return Scale(activation=Activation("softcap", limit))(logits)
