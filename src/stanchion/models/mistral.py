"""Mistral: Llama with a sliding window in every layer."""

from dataclasses import replace

from stanchion.models.decoder import Decoder
from stanchion.models.layers import SelfAttention, Sublayer, grouped_attention


class Mistral(Decoder):
    def attention(self, index: int, name: str) -> Sublayer:
        self.config.expect("layer_types")
        window = self.config.optional_size("sliding_window", 4096)
        attention = replace(grouped_attention(self.config), window=window)
        return SelfAttention.named(name, self.hidden_size, attention, False, False)
