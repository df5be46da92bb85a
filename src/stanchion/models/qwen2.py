"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values."""

from dataclasses import replace

from stanchion.models.config import ModelConfig
from stanchion.models.decoder import Decoder
from stanchion.models.layers import SelfAttention, Sublayer, grouped_attention
from stanchion.types.errors import StartupError


class Qwen2(Decoder):
    def attention(self, index: int, name: str) -> Sublayer:
        attention = replace(grouped_attention(self.config), window=layer_window(self.config, index))
        return SelfAttention.named(name, self.hidden_size, attention, True, False)


def sliding_window(config: ModelConfig) -> int | None:
    is_on = config.get("use_sliding_window", bool, False)
    return config.optional_size("sliding_window", 4096) if is_on else None


def layer_window(config: ModelConfig, index: int) -> int | None:
    """Qwen slides only in the layers that the config lists, or from some depth on."""
    if "layer_types" not in config:
        return sliding_window(config) if index >= config.get("max_window_layers", int, 28) else None
    kind = config.get("layer_types", list)[index : index + 1]
    if kind not in (["full_attention"], ["sliding_attention"]):
        raise StartupError(f"config.json: layer_types has no supported type for layer {index}")
    return sliding_window(config) if kind == ["sliding_attention"] else None
