"""Llama: pre-norm blocks of grouped-query attention and a gated MLP."""

from dataclasses import dataclass

from stanchion.models.config import ModelConfig
from stanchion.models.rope import RopeConfig
from stanchion.ops.protocol import Attention, Linear, Norm, Ops, Rows
from stanchion.types.errors import StartupError


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


class Llama:
    def __init__(self, config: ModelConfig) -> None:
        config.expect("hidden_act", "silu", "swish")
        self.vocab_size = config.size("vocab_size")
        self.hidden_size = hidden = config.size("hidden_size")
        self.layer_count = config.size("num_hidden_layers")
        self._epsilon = config.number("rms_norm_eps", 1e-6)

        heads = config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise StartupError("config.json: num_key_value_heads must divide num_attention_heads")
        size, rope = config.size("head_dim", hidden // heads), RopeConfig(config)
        self.max_length = rope.max_length
        self._attention = Attention(heads, kv_heads, size, size**-0.5, rope.rope(size))

        self._layers = [self._layer(config, f"model.layers.{i}") for i in range(self.layer_count)]
        self._embedding = Linear((("model.embed_tokens", self.vocab_size),), hidden)
        self._final_norm = Norm("model.norm", hidden, self._epsilon)
        self._tied = config.get("tie_word_embeddings", bool, False)
        self._head = (
            self._embedding if self._tied else Linear((("lm_head", self.vocab_size),), hidden)
        )

    def _layer(self, config: ModelConfig, name: str) -> Layer:
        hidden, inner = self.hidden_size, config.size("intermediate_size")
        queries = self._attention.heads * self._attention.head_size
        keys = self._attention.kv_heads * self._attention.head_size
        attention_bias = config.get("attention_bias", bool, False)
        mlp_bias = config.get("mlp_bias", bool, False)
        qkv = tuple(
            (f"{name}.self_attn.{part}_proj", width)
            for part, width in (("q", queries), ("k", keys), ("v", keys))
        )
        gate_up = ((f"{name}.mlp.gate_proj", inner), (f"{name}.mlp.up_proj", inner))
        return Layer(
            attention_norm=Norm(f"{name}.input_layernorm", hidden, self._epsilon),
            qkv=Linear(qkv, hidden, attention_bias),
            out=Linear(((f"{name}.self_attn.o_proj", hidden),), queries, attention_bias),
            mlp_norm=Norm(f"{name}.post_attention_layernorm", hidden, self._epsilon),
            gate_up=Linear(gate_up, hidden, mlp_bias, gated=True),
            down=Linear(((f"{name}.mlp.down_proj", hidden),), inner, mlp_bias),
        )

    def embed(self, ops: Ops[Rows]) -> Rows:
        return ops.embed(self._embedding)

    def block(self, ops: Ops[Rows], index: int, x: Rows) -> Rows:
        layer = self._layers[index]
        qkv = ops.linear(ops.norm(x, layer.attention_norm), layer.qkv)
        x = ops.linear(ops.attend(qkv, self._attention), layer.out, residual=x)
        hidden = ops.linear(ops.norm(x, layer.mlp_norm), layer.gate_up)
        return ops.linear(hidden, layer.down, residual=x)

    def logits(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.linear(ops.norm(x, self._final_norm), self._head)

    def ignores(self, tensor: str) -> bool:
        return tensor.endswith("rotary_emb.inv_freq") or (self._tied and tensor == "lm_head.weight")
