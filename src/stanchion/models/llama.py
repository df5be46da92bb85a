"""Llama, and the models that reuse its class, such as SmolLM2 and h2o-danube3."""

from stanchion.models.decoder import Decoder
from stanchion.models.layers import SelfAttention, Sublayer, grouped_attention


class Llama(Decoder):
    def attention(self, index: int, name: str) -> Sublayer:
        bias = self.config.get("attention_bias", bool, False)
        attention = grouped_attention(self.config)
        return SelfAttention.named(name, self.hidden_size, attention, bias, bias)
