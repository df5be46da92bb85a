"""Qwen3: each query and key head is normalised before it is rotated. And Qwen3-MoE."""

from stanchion.models import attention, mlp
from stanchion.models.qwen2 import Qwen2, sliding_window
from stanchion.ops import Router, Value


class Qwen3(Qwen2):
    defaults = {"head_dim": 128}

    def attention(self, x: Value, residual: Value, index: int, name: str) -> Value:
        plain = attention.grouped(self.config, name, self.window(index))
        normed = attention.with_head_norms(plain, self.norm)
        bias = self.config.get("attention_bias", bool, False)
        return attention.self_attention(x, residual, normed, bias, bias)


class Qwen3Moe(Qwen3):
    defaults = {}

    def window(self, index: int) -> int | None:
        return sliding_window(self.config)

    def mlp(self, x: Value, residual: Value, index: int, name: str) -> Value:
        is_between = (index + 1) % self.config.size("decoder_sparse_step", 1)
        if is_between or index in self.config.get("mlp_only_layers", list, []):
            return super().mlp(x, residual, index, name)
        return self.experts(x, residual, name)

    def experts(self, x: Value, residual: Value, name: str) -> Value:
        config = self.config
        router = Router(
            experts=config.size("num_experts", config.optional_size("num_local_experts")),
            chosen=config.size("num_experts_per_tok"),
            normalise=config.get("norm_topk_prob", bool, False),
        )
        return mlp.experts(x, residual, name, config.size("moe_intermediate_size"), router)
