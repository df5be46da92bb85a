"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values."""

from stanchion.models import attention
from stanchion.models.config import ModelConfig
from stanchion.models.decoder import Decoder
from stanchion.models.rope import FULL, SLIDING
from stanchion.ops import Value


class Qwen2(Decoder):
    def attention(self, x: Value, residual: Value, index: int, name: str) -> Value:
        own = attention.grouped(self.config, name, self.window(index))
        return attention.self_attention(x, residual, own, qkv_bias=True)

    def window(self, index: int) -> int | None:
        """Qwen slides only in the layers that the config lists, or from some depth on."""
        depth = self.config.get("max_window_layers", int, 28)
        implied = [FULL if layer < depth else SLIDING for layer in range(self.layer_count)]
        kind = self.config.each_layer("layer_types", (FULL, SLIDING), implied)[index]
        return sliding_window(self.config) if kind == SLIDING else None


def sliding_window(config: ModelConfig) -> int | None:
    is_on = config.get("use_sliding_window", bool, False)
    return config.optional_size("sliding_window", 4096) if is_on else None
