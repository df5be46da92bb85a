"""LFM2 and LFM2.5, dense and with experts: gated short convolutions, with some attention."""

from dataclasses import replace

from stanchion.models import attention, mlp
from stanchion.models.decoder import Decoder
from stanchion.models.rope import FULL
from stanchion.ops import Convolve, Linear, Router, Value, Vector, multiply, project
from stanchion.ops.ranges import consecutive


class Lfm2(Decoder):
    renames = {
        "norm_eps": "rms_norm_eps",
        "block_ff_dim": "intermediate_size",
        "tie_embedding": "tie_word_embeddings",
    }
    defaults = {
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "block_ffn_dim_multiplier": 1.0,
    }
    final_norm_name = "model.embedding_norm"

    def layer(self, x: Value, index: int, name: str) -> Value:
        layers = range(self.layer_count)
        full = self.config.get("full_attn_idxs", list, list(layers))
        implied = [FULL if layer in full else "conv" for layer in layers]
        normed = self.normed(x, f"{name}.operator_norm")
        if self.config.each_layer("layer_types", (FULL, "conv"), implied)[index] == FULL:
            x = self.attention(normed, x, index, f"{name}.self_attn")
        else:
            x = self.convolution(normed, x, f"{name}.conv")
        normed = self.normed(x.start_block(), f"{name}.ffn_norm")
        return self.mlp(normed, x, index, f"{name}.feed_forward")

    def attention(self, x: Value, residual: Value, index: int, name: str) -> Value:
        plain = attention.grouped(self.config, name)
        normed = replace(
            plain,
            query_norm=self.norm(f"{name}.q_layernorm", plain.head_size),
            key_norm=self.norm(f"{name}.k_layernorm", plain.head_size),
        )
        mixed = normed(attention.qkv(normed, x.width)(x))
        return project(mixed, f"{name}.out_proj", x.width, residual)

    def convolution(self, x: Value, residual: Value, name: str) -> Value:
        bias, width = self.config.get("conv_bias", bool, False), x.width
        stored = Linear.of({f"{name}.in_proj": 3 * width}, width, bias=bias)
        b, c, values = (stored.rearranged(third)(x) for third in consecutive(width, width, width))
        taps = Vector.of(f"{name}.conv.weight", width, 1, self.config.size("conv_L_cache", 3))
        convolve = Convolve(name, taps, Vector.of(f"{name}.conv.bias", width) if bias else None)
        mixed = multiply(c, convolve(multiply(b, values)))
        return project(mixed, f"{name}.out_proj", width, residual, bias=bias)

    def mlp(self, x: Value, residual: Value, index: int, name: str) -> Value:
        config, inner = self.config, self.config.size("intermediate_size")
        if config.get("block_auto_adjust_ff_dim", bool, True):
            inner = 2 * inner // 3
            if "block_ffn_dim_multiplier" in config:
                unit = config.size("block_multiple_of", 256)
                inner = -(-int(config.number("block_ffn_dim_multiplier") * inner) // unit) * unit
        return mlp.gated(name, x.width, inner, modules=mlp.W1_W3_W2)(x, residual)


class Lfm2Moe(Lfm2):
    defaults = {**Lfm2.defaults, "block_auto_adjust_ff_dim": False}

    def mlp(self, x: Value, residual: Value, index: int, name: str) -> Value:
        config = self.config
        if index < config.get("num_dense_layers", int, 2):
            return super().mlp(x, residual, index, name)
        count, has_bias = config.size("num_experts"), config.get("use_expert_bias", bool, True)
        router = Router(
            experts=count,
            chosen=config.size("num_experts_per_tok"),
            scoring="sigmoid",
            bias=Vector.of(f"{name}.expert_bias", count) if has_bias else None,
            normalise=config.get("norm_topk_prob", bool, True),
            scale=config.number("routed_scaling_factor", 1.0),
        )
        inner = config.size("moe_intermediate_size")
        return mlp.experts(x, residual, name, inner, router, mlp.W1_W3_W2)
