"""Mistral and Ministral 3: Llama with a sliding window in every layer, or in none. And Mixtral."""

from stanchion.models import attention, mlp
from stanchion.models.config import ModelConfig
from stanchion.models.decoder import Decoder
from stanchion.ops import Router, Value


class Mistral(Decoder):
    defaults = {"sliding_window": 4096}

    def attention(self, x: Value, residual: Value, index: int, name: str) -> Value:
        self.config.expect("layer_types")
        sliding = attention.grouped(self.config, name, self.config.optional_size("sliding_window"))
        return attention.self_attention(x, residual, sliding)


class Ministral3(Mistral):
    defaults = {"head_dim": 128, "rms_norm_eps": 1e-5}

    def __init__(self, config: ModelConfig) -> None:
        # Mistral3ForConditionalGeneration wraps other text models too.
        config.expect("model_type", "mistral", "ministral3")
        super().__init__(config)


class Mixtral(Mistral):
    defaults = {"rope_theta": 1e6, "rms_norm_eps": 1e-5}

    def mlp(self, x: Value, residual: Value, index: int, name: str) -> Value:
        name = name.removesuffix("mlp") + "block_sparse_moe"
        inner = self.config.size("intermediate_size")
        return mlp.experts(x, residual, name, inner, self.router(name), mlp.W1_W3_W2)

    def router(self, name: str) -> Router:
        size = self.config.size
        return Router(size("num_local_experts"), size("num_experts_per_tok"), normalise=True)
