"""GPT-2: learned positions, LayerNorm, and matrices that are stored transposed."""

from dataclasses import replace
from typing import Any

from stanchion.models import attention
from stanchion.models.decoder import Decoder
from stanchion.ops import GELU, NO_ROPE, Embed, Linear, Norm, Part, Value, add
from stanchion.types.errors import StartupError


class Gpt2(Decoder):
    renames = {
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
        "layer_norm_epsilon": "rms_norm_eps",
    }
    defaults = {"rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    embedding_name, layers_name = "transformer.wte", "transformer.h"
    final_norm_name = "transformer.ln_f"

    def embed(self, tokens: Value) -> Value:
        if self.config.size("max_model_len", self.max_length) > self.max_length:
            raise StartupError(f"this model has learned only {self.max_length} positions")
        table = Linear.of({"transformer.wpe": self.max_length}, self.hidden_size, min_bits=16)
        return add(super().embed(tokens), Embed(table, by_position=True)(tokens))

    def layer(self, x: Value, index: int, name: str) -> Value:
        config, width = self.config, x.width
        config.expect("activation_function", "gelu_new", "gelu_pytorch_tanh")
        config.expect("scale_attn_weights", True)
        config.expect("scale_attn_by_inverse_layer_idx", False)
        heads = config.size("num_attention_heads")
        plain = attention.grouped(config.overlaid({"num_key_value_heads": heads}), f"{name}.attn")
        qkv = _conv1d(self.normed(x, f"{name}.ln_1"), f"{name}.attn.c_attn", 3 * width)
        x = _conv1d(replace(plain, rope=NO_ROPE)(qkv), f"{name}.attn.c_proj", width, x)
        normed = self.normed(x.start_block(), f"{name}.ln_2")
        inner = _conv1d(
            normed, f"{name}.mlp.c_fc", config.size("n_inner", 4 * width), activation=GELU
        )
        return _conv1d(inner, f"{name}.mlp.c_proj", width, x)

    def norm(self, name: str, width: int) -> Norm:
        return Norm(name, width, self.epsilon, centred=True, bias=True)

    def ignores(self, tensor: str) -> bool:
        return tensor.endswith((".attn.bias", ".attn.masked_bias")) or super().ignores(tensor)


def _conv1d(
    x: Value, name: str, outputs: int, residual: Value | None = None, **options: Any
) -> Value:
    part = Part(name, outputs, range(outputs), transposed=True)
    return Linear((part,), x.width, bias=True, **options)(x, residual)
