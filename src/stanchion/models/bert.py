"""BERT and RoBERTa: post-norm encoders with learned positions, in which all rows see each other."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from stanchion.models import attention
from stanchion.models.config import ModelConfig
from stanchion.ops import (
    GELU,
    GELU_ERF,
    NO_ROPE,
    SILU,
    TANH,
    Embed,
    Linear,
    Norm,
    Pool,
    Value,
    add,
    project,
)

POSITION_AXIS, TYPE_AXIS = 0, 1  # of a row's coordinates
ACTIVATIONS = {"gelu": GELU_ERF, "gelu_new": GELU, "gelu_pytorch_tanh": GELU, "silu": SILU}


class Bert:
    root: ClassVar[str] = "bert"
    classifier_names: ClassVar[tuple[str, str]] = "bert.pooler.dense", "classifier"
    first_position = 0

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        config.expect("hidden_act", *ACTIVATIONS)
        config.expect("position_embedding_type", "absolute")
        config.expect("is_decoder", False)
        self.vocab_size, self.hidden_size = config.size("vocab_size"), config.size("hidden_size")
        self.type_count = config.size("type_vocab_size", 2)
        self.max_length = config.size("max_position_embeddings", 512) - self.first_position

    def positions(self, tokens: Sequence[int]) -> Sequence[int]:
        return range(len(tokens))

    def states(self, tokens: Value, first_only: bool) -> Value:
        """With `first_only`, the first row alone goes on past the last attention."""
        x, count = self._embed(tokens), self.config.size("num_hidden_layers")
        activation = ACTIVATIONS[self.config.get("hidden_act", str, "gelu")]
        width, inner = x.width, self.config.size("intermediate_size")
        for index in range(count):
            name = f"{self.root}.encoder.layer.{index}"
            mixed = self._attention(x.start_block(), f"{name}.attention.self")
            if first_only and index == count - 1:
                mixed, x = Pool("first")(mixed), Pool("first")(x).start_block()
            x = project(mixed, f"{name}.attention.output.dense", width, x, bias=True)
            x = self._normed(x, f"{name}.attention.output").start_block()
            up = project(x, f"{name}.intermediate.dense", inner, bias=True, activation=activation)
            x = project(up, f"{name}.output.dense", width, x, bias=True)
            x = self._normed(x, f"{name}.output")
        return x

    def classify(self, x: Value, labels: int) -> Value:
        dense, output = self.classifier_names
        x = project(x, dense, x.width, bias=True, activation=TANH, min_bits=16)
        return project(x, output, labels, bias=True, min_bits=16)

    def ignores(self, tensor: str) -> bool:
        """The heads of pretraining, and counters that older savers kept."""
        is_head = tensor.startswith(("cls.", f"{self.root}.pooler."))
        return is_head or tensor.endswith((".position_ids", ".token_type_ids"))

    def _embed(self, tokens: Value) -> Value:
        name = f"{self.root}.embeddings"

        def table(kind: str, rows: int, min_bits: int) -> Linear:
            modules = {f"{name}.{kind}_embeddings": rows}
            return Linear.of(modules, self.hidden_size, min_bits=min_bits)

        x = Embed(table("word", self.vocab_size, 8))(tokens)
        for kind, rows, axis in (
            ("token_type", self.type_count, TYPE_AXIS),
            ("position", self.first_position + self.max_length, POSITION_AXIS),
        ):
            x = add(x, Embed(table(kind, rows, 16), by_position=True, axis=axis)(tokens))
        return self._normed(x, name)

    def _attention(self, x: Value, name: str) -> Value:
        modules = {f"{name}.{module}": x.width for module in ("query", "key", "value")}
        joining = replace(attention.grouped(self.config, name), rope=NO_ROPE, joins=True)
        return joining(Linear.of(modules, x.width, bias=True)(x))

    def _normed(self, x: Value, name: str) -> Value:
        epsilon = self.config.number("layer_norm_eps", 1e-12)
        return Norm(f"{name}.LayerNorm", x.width, epsilon, centred=True, bias=True)(x)


class Roberta(Bert):
    """XLM-RoBERTa and CamemBERT differ only in their tokenizers."""

    root = "roberta"
    classifier_names = "classifier.dense", "classifier.out_proj"

    def __init__(self, config: ModelConfig) -> None:
        self._padding = config.get("pad_token_id", int, 1)
        self.first_position = self._padding + 1
        super().__init__(config)

    def positions(self, tokens: Sequence[int]) -> Sequence[int]:
        """A padding token, which a text can spell, has its id for a position and is not counted."""
        counted = iter(range(self.first_position, self.first_position + len(tokens)))
        return [token if token == self._padding else next(counted) for token in tokens]
