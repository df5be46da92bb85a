"""gpt-oss: sliding and full layers in turn, attention sinks, and experts with a clamped SwiGLU."""

from dataclasses import replace

from stanchion.models import attention, mlp
from stanchion.models.decoder import Decoder
from stanchion.models.mlp import Mlp
from stanchion.models.rope import FULL, SLIDING
from stanchion.ops import Activation, Linear, Part, Router, Value, Vector


class GptOss(Decoder):
    defaults = {"head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 150000.0, "sliding_window": 128}

    def attention(self, x: Value, residual: Value, index: int, name: str) -> Value:
        config = self.config
        implied = [FULL if layer % 2 else SLIDING for layer in range(self.layer_count)]
        slides = config.each_layer("layer_types", (FULL, SLIDING), implied)[index] == SLIDING
        plain = attention.grouped(config, name, config.size("sliding_window") if slides else None)
        sunk = replace(plain, sinks=Vector.of(f"{name}.sinks", plain.heads))
        bias = config.get("attention_bias", bool, True)
        return attention.self_attention(x, residual, sunk, bias, bias)

    def mlp(self, x: Value, residual: Value, index: int, name: str) -> Value:
        size = self.config.size
        # A softmax over the chosen logits alone is the whole one, normalised over the chosen.
        router = Router(size("num_local_experts"), size("num_experts_per_tok"), normalise=True)
        experts = [self.expert(f"{name}.experts.{i}") for i in range(router.experts)]
        return mlp.mix(x, mlp.route(x, f"{name}.router", router, bias=True), experts, residual)

    def expert(self, name: str) -> Mlp:
        hidden, inner = self.hidden_size, self.config.size("intermediate_size")
        gate, up = (
            Part(f"{name}.gate_up_proj", 2 * inner, range(first, 2 * inner, 2), transposed=True)
            for first in (0, 1)
        )
        down = Part(f"{name}.down_proj", hidden, range(hidden), transposed=True)
        swiglu = Activation("clamped_swiglu", self.config.number("swiglu_limit", 7.0))
        return Mlp(
            Linear((gate, up), hidden, bias=True, activation=swiglu, gated=True),
            Linear((down,), inner, bias=True),
        )
