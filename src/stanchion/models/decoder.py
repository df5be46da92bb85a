"""The stack of pre-norm blocks that every architecture here is built on."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from stanchion.models import attention, mlp
from stanchion.models.config import ModelConfig
from stanchion.models.rope import RopeConfig
from stanchion.models.towers import build_tower
from stanchion.models.towers.tower import apart
from stanchion.ops import Embed, Given, Linear, Norm, Trace, Value, add, multiply


class Decoder:
    """Llama's layout. An architecture overrides the parts in which it differs.

    Each method runs once, to be traced. `name` is what the checkpoint calls the module, and an
    attention or MLP adds `residual` to its output.
    """

    renames: ClassVar[Mapping[str, str]] = {}  # the family's keys in config.json, and ours for them
    defaults: ClassVar[Mapping[str, Any]] = {}  # for keys that config.json may leave out
    norm_offset: ClassVar[float] = 0.0
    rotates_in_part: ClassVar[bool] = False  # it honours partial_rotary_factor
    overflows_float16: ClassVar[bool] = False
    embedding_name: ClassVar[str] = "model.embed_tokens"
    layers_name: ClassVar[str] = "model.layers"
    final_norm_name: ClassVar[str] = "model.norm"
    emits = False

    def __init__(self, config: ModelConfig) -> None:
        self.config = config = config.renamed(self.renames).with_defaults(self.defaults)
        config.expect("hidden_act", "silu", "swish")
        self.vocab_size = config.size("vocab_size")
        self.hidden_size = config.size("hidden_size")
        self.layer_count = config.size("num_hidden_layers")
        rope = RopeConfig(config)
        if not self.rotates_in_part:
            rope.expect_whole_heads()
        self.max_length = rope.max_length
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.is_tied = config.get("tie_word_embeddings", bool, False)
        self.tower = tower = build_tower(config)
        self.longest_joined = tower.max_tokens if tower and tower.is_joined else 0

    @cached_property
    def trace(self) -> Trace:
        return Trace(self.forward)

    def forward(self, tokens: Value) -> Value:
        return self.logits(self.states(tokens))

    def states(self, tokens: Value) -> Value:
        x, deep_stack = self.with_pictures(tokens, self.embed(tokens))
        self.before_layers(tokens, x)
        for index in range(self.layer_count):
            x = self.layer(x.start_block(), index, f"{self.layers_name}.{index}")
            x = add(x, deep_stack[index]) if index < len(deep_stack) else x
        return self.normed(x.start_block(), self.final_norm_name)

    def embed(self, tokens: Value) -> Value:
        return Embed(self._table(self.embedding_name))(tokens)

    def with_pictures(self, tokens: Value, x: Value) -> tuple[Value, list[Value]]:
        """The embeddings, and what pictures add to the output of each of the first layers.

        A picture's row is given as -1, which cancels its token's embedding, and then the tower's
        output. A row of text is given as zeros, so it keeps its bits.
        """
        if self.tower is None:
            return x, []
        widths = 1, *[x.width] * (1 + len(self.tower.taps))
        cancel, rows, *deep_stack = apart(Given(sum(widths))(tokens), *widths)
        return add(add(x, multiply(x, cancel)), rows), deep_stack

    def before_layers(self, tokens: Value, x: Value) -> None:
        """The place to make a stream that the layers will read."""

    def layer(self, x: Value, index: int, name: str) -> Value:
        x = self.attention(self.normed(x, f"{name}.input_layernorm"), x, index, f"{name}.self_attn")
        normed = self.normed(x.start_block(), f"{name}.post_attention_layernorm")
        return self.mlp(normed, x, index, f"{name}.mlp")

    def attention(self, x: Value, residual: Value, index: int, name: str) -> Value:
        bias = self.config.get("attention_bias", bool, False)
        plain = attention.grouped(self.config, name)
        return attention.self_attention(x, residual, plain, bias, bias)

    def mlp(self, x: Value, residual: Value, index: int, name: str) -> Value:
        bias = self.config.get("mlp_bias", bool, False)
        inner = self.config.size("intermediate_size")
        return mlp.gated(name, x.width, inner, bias=bias)(x, residual)

    def logits(self, x: Value) -> Value:
        return self._table(self.embedding_name if self.is_tied else "lm_head")(x)

    def norm(self, name: str, width: int) -> Norm:
        return Norm(name, width, self.epsilon, self.norm_offset)

    def normed(self, x: Value, name: str) -> Value:
        return self.norm(name, x.width)(x)

    def ignores(self, tensor: str) -> bool:
        """Multi-token prediction heads lie under `mtp`, or in layers past the last."""
        count = self.config.get("num_nextn_predict_layers", int, 0)
        further = (f"{self.layers_name}.{self.layer_count + index}." for index in range(count))
        is_copy = self.is_tied and tensor == "lm_head.weight"
        is_derived = tensor.endswith("rotary_emb.inv_freq")
        return is_copy or is_derived or tensor.startswith(("mtp.", *further))

    def _table(self, name: str) -> Linear:
        return Linear.of({name: self.vocab_size}, self.hidden_size, min_bits=8)
