"""The stack of pre-norm blocks that every architecture here is built on."""

from abc import ABC, abstractmethod

from stanchion.models.config import ModelConfig
from stanchion.models.layers import Mlp, Sublayer
from stanchion.models.rope import RopeConfig
from stanchion.ops.protocol import Linear, Norm, Ops, Rows


class Decoder(ABC):
    """An architecture says what each layer's attention and MLP are."""

    def __init__(self, config: ModelConfig) -> None:
        config.expect("hidden_act", "silu", "swish")
        self.config = config
        self.vocab_size = config.size("vocab_size")
        self.hidden_size = hidden = config.size("hidden_size")
        self.layer_count = config.size("num_hidden_layers")
        self.max_length = RopeConfig(config).max_length
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self._blocks = [self._sublayers(index) for index in range(self.layer_count)]
        # Nothing after the last attention reaches the cache, so only scored rows need it.
        self._last_mlp = self._blocks[-1].pop()
        self._final_norm = Norm("model.norm", hidden, self.epsilon)
        self._tied = config.get("tie_word_embeddings", bool, False)
        self._embedding = Linear.of({"model.embed_tokens": self.vocab_size}, hidden, min_bits=8)
        head = Linear.of({"lm_head": self.vocab_size}, hidden, min_bits=8)
        self._head = self._embedding if self._tied else head

    @abstractmethod
    def attention(self, index: int, name: str) -> Sublayer: ...

    def mlp(self, index: int, name: str) -> Sublayer:
        bias = self.config.get("mlp_bias", bool, False)
        return Mlp.named(name, self.hidden_size, self.config.size("intermediate_size"), bias)

    def _sublayers(self, index: int) -> list[tuple[Norm, Sublayer]]:
        name = f"model.layers.{index}"
        return [
            (Norm(f"{name}.{norm}", self.hidden_size, self.epsilon), sublayer)
            for norm, sublayer in (
                ("input_layernorm", self.attention(index, f"{name}.self_attn")),
                ("post_attention_layernorm", self.mlp(index, f"{name}.mlp")),
            )
        ]

    def embed(self, ops: Ops[Rows]) -> Rows:
        return ops.embed(self._embedding)

    def block(self, ops: Ops[Rows], index: int, x: Rows) -> Rows:
        for norm, sublayer in self._blocks[index]:
            x = sublayer(ops, ops.norm(x, norm), residual=x)
        return x

    def logits(self, ops: Ops[Rows], x: Rows) -> Rows:
        norm, mlp = self._last_mlp
        x = mlp(ops, ops.norm(x, norm), residual=x)
        return ops.linear(ops.norm(x, self._final_norm), self._head)

    def ignores(self, tensor: str) -> bool:
        return tensor.endswith("rotary_emb.inv_freq") or (self._tied and tensor == "lm_head.weight")
