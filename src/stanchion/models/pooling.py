"""An encoder or a decoder as a model that gives one vector for a prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from stanchion.models.bert import Bert
from stanchion.models.decoder import Decoder
from stanchion.ops import (
    GELU_ERF,
    SIGMOID,
    SILU,
    TANH,
    Attention,
    Columns,
    Linear,
    Op,
    Pool,
    Scale,
    Trace,
    Value,
    add,
    join,
    project,
)
from stanchion.types.errors import StartupError
from stanchion.types.pooling import Mode, Task

KEY = "stanchion_pooler"  # among a model's values, if it pools
HEADS = ("lm_head.", "score.", "classifier.")  # of which a model may read none
DENSE_ACTIVATIONS = {
    "Identity": None,
    "Tanh": TANH,
    "GELU": GELU_ERF,
    "Sigmoid": SIGMOID,
    "SiLU": SILU,
}

Finish = Literal["normalise", "sigmoid", "softmax", "identity"]


class Dense(NamedTuple):
    name: str
    outputs: int
    bias: bool
    activation: str  # of DENSE_ACTIVATIONS


@dataclass(frozen=True, kw_only=True, slots=True)
class Pooler:
    """How a text becomes a prompt, and how that prompt's last states become one vector."""

    task: Task
    max_length: int | None  # that the model was trained for, if its files say
    lower_case: bool
    modes: tuple[Mode, ...]  # whose vectors lie side by side
    dense: tuple[Dense, ...]  # without them, a classifier has its family's head
    answers: tuple[int, ...]  # or gives the first token's logit, less that of any second
    labels: tuple[str, ...]
    # The rest is applied for each request, which may overrule it.
    activation: Finish
    use_activation: bool
    dimensions: int | None
    trained_dimensions: tuple[int, ...]  # if any are listed, no others are served

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From what `asdict` gave, which may have crossed the wire."""
        return cls(**{**values, "dense": tuple(Dense(*each) for each in values["dense"])})


class PoolingModel:
    emits = True

    def __init__(self, backbone: Bert | Decoder, pooler: Pooler) -> None:
        self.backbone, self.pooler, self.vocab_size = backbone, pooler, backbone.vocab_size
        is_encoder, config = isinstance(backbone, Bert), backbone.config
        self.overflows_float16 = isinstance(backbone, Decoder) and backbone.overflows_float16
        self._is_causal = not is_encoder and config.get("is_causal", bool, True)
        asked = config.optional_size("max_model_len")
        if is_encoder and asked and asked > backbone.max_length:
            raise StartupError(f"this model has learned only {backbone.max_length} positions")
        self.max_length = min(asked or pooler.max_length or 2**30, backbone.max_length)
        # A last row that looks only back needs no join, and so keeps chunks and the prefix cache.
        joins = not self._is_causal or set(pooler.modes) != {"last"}
        self.longest_joined = (asked or self.max_length) if joins else 0

    @cached_property
    def trace(self) -> Trace:
        return Trace(self._forward)

    @property
    def width(self) -> int:
        return self.trace.output.width

    @property
    def summary(self) -> str:
        pooler = self.pooler
        steps = [" and ".join(pooler.modes), *["dense"] * len(pooler.dense)]
        steps += [pooler.activation] if pooler.use_activation else []
        return (
            f"{pooler.task} with a width of {pooler.dimensions or self.width}: {', '.join(steps)}"
        )

    def _forward(self, tokens: Value) -> Value:
        x, pooler = self._pooled(tokens), self.pooler
        for dense in pooler.dense:
            activation = DENSE_ACTIVATIONS[dense.activation]
            x = project(
                x, dense.name, dense.outputs, bias=dense.bias, activation=activation, min_bits=16
            )
        if pooler.task == "embed" or pooler.dense:
            return x
        if isinstance(self.backbone, Bert):
            return self.backbone.classify(x, len(pooler.labels))
        if pooler.answers:
            return self._answer(self.backbone, x)
        return project(x, "score", len(pooler.labels), min_bits=16)

    def _pooled(self, tokens: Value) -> Value:
        backbone, modes = self.backbone, tuple(self.pooler.modes)
        if isinstance(backbone, Bert):
            x = backbone.states(tokens, first_only=modes == ("first",))
            if modes == ("first",):
                return x
        elif self._is_causal:
            x = backbone.states(tokens)
        else:
            x = _looking_ahead(Trace(backbone.states), tokens)
        if modes == ("last",):
            return x
        pooled = [x if mode == "last" else Pool(mode)(x) for mode in modes]
        x.start_block()
        return join(*pooled)

    def _answer(self, decoder: Decoder, x: Value) -> Value:
        name = decoder.embedding_name if decoder.is_tied else "lm_head"
        head = Linear.of({name: self.vocab_size}, x.width, min_bits=16)
        logits = head.rearranged(*(range(token, token + 1) for token in self.pooler.answers))(x)
        if logits.width == 1:
            return logits
        yes, no = (Columns((range(i, i + 1),))(logits) for i in range(2))
        return add(yes, Scale(-1.0)(no))

    def ignores(self, tensor: str) -> bool:
        return tensor.startswith(HEADS) or self.backbone.ignores(tensor)


def _looking_ahead(causal: Trace, tokens: Value) -> Value:
    """Repeats a decoder's calls, with attention that sees the whole prompt."""

    def joining(op: Op) -> Op:
        if isinstance(op, Attention) and op.window is None and op.dual_chunk is None:
            return replace(op, joins=True)
        if op.reads_other_rows:
            raise StartupError("config.json: is_causal = False needs full attention in each layer")
        return op

    values = {causal.input: tokens}
    for index, call in enumerate(causal.calls):
        if index in causal.cuts:
            tokens.start_block()
        values[call.output] = joining(call.op)(*map(values.get, call.inputs))
    return values[causal.output]
