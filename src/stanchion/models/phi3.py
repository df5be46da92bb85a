"""Phi-3 and Phi-4: Mistral with its projections fused."""

from stanchion.models import attention
from stanchion.models.decoder import Decoder
from stanchion.ops import SILU, Value, project


class Phi3(Decoder):
    defaults = {"rms_norm_eps": 1e-5}
    rotates_in_part = True

    def attention(self, x: Value, residual: Value, index: int, name: str) -> Value:
        window = self.config.optional_size("sliding_window")
        # Some state a window that no context fills. As a window, its pages would be shared less.
        longest = self.config.size("max_model_len", self.max_length)
        own = attention.grouped(self.config, name, window if window and window < longest else None)
        qkv = project(x, f"{name}.qkv_proj", (own.heads + 2 * own.kv_heads) * own.head_size)
        return project(own(qkv), f"{name}.o_proj", x.width, residual)

    def mlp(self, x: Value, residual: Value, index: int, name: str) -> Value:
        rows = 2 * self.config.size("intermediate_size")
        inner = project(x, f"{name}.gate_up_proj", rows, activation=SILU, gated=True)
        return project(inner, f"{name}.down_proj", x.width, residual)
