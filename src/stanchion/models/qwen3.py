"""Qwen3: each query and key head is normalised before it is rotated."""

from dataclasses import replace

from stanchion.models.decoder import Decoder
from stanchion.models.layers import SelfAttention, Sublayer, grouped_attention
from stanchion.models.qwen2 import layer_window
from stanchion.ops.protocol import Norm


class Qwen3(Decoder):
    default_head_size: int | None = 128

    def window(self, index: int) -> int | None:
        return layer_window(self.config, index)

    def attention(self, index: int, name: str) -> Sublayer:
        plain = grouped_attention(self.config, self.default_head_size)
        attention = replace(
            plain,
            query_norm=Norm(f"{name}.q_norm", plain.head_size, self.epsilon),
            key_norm=Norm(f"{name}.k_norm", plain.head_size, self.epsilon),
            window=self.window(index),
        )
        bias = self.config.get("attention_bias", bool, False)
        return SelfAttention.named(name, self.hidden_size, attention, bias, bias)
