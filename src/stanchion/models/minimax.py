"""MiniMax-M2: Mixtral with a biased sigmoid router, and norms that span all heads at once."""

from dataclasses import replace

from stanchion.models import attention
from stanchion.models.mistral import Mixtral
from stanchion.ops import Router, Value, Vector, join, project


class MiniMaxM2(Mixtral):
    renames = {"num_mtp_modules": "num_nextn_predict_layers"}
    defaults = {"head_dim": 128, "rope_theta": 5e6}
    rotates_in_part = True

    def attention(self, x: Value, residual: Value, index: int, name: str) -> Value:
        self.config.expect("use_qk_norm", True)
        self.config.expect("qk_norm_type", "per_layer")
        plain = attention.grouped(self.config, name)
        parts = attention.qkv(plain, x.width).parts
        q, k, v = (project(x, part.name, part.outputs) for part in parts)
        qkv = join(self.normed(q, f"{name}.q_norm"), self.normed(k, f"{name}.k_norm"), v)
        return project(plain(qkv), f"{name}.o_proj", x.width, residual)

    def router(self, name: str) -> Router:
        self.config.expect("scoring_func", "sigmoid")
        self.config.expect("shared_intermediate_size", 0)
        router = super().router(name)
        bias = Vector.of(f"{name}.e_score_correction_bias", router.experts)
        return replace(router, scoring="sigmoid", bias=bias)
