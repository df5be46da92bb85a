"""EAGLE-3: a Llama layer that drafts from three of the target's residual streams."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from stanchion.models import attention
from stanchion.models.config import ModelConfig
from stanchion.models.decoder import Decoder
from stanchion.models.heads import DraftHead
from stanchion.ops import SIGMOID, Columns, Linear, Norm, Scale, Value, join, project
from stanchion.types.errors import StartupError

LAYER = "model.layers.0"
TAPS = "eagle_aux_hidden_state_layer_ids"
NEVER = -1e4  # the logit of a token that a head lacks
FILLERS = 256  # of those logits, so that a gap in its vocabulary is filled in a few runs


def is_eagle3(values: Mapping[str, Any]) -> bool:
    """The first ones were published as plain Llamas, with a vocabulary of their own."""
    names = values.get("architectures"), values.get("speculators_model_type")
    return "eagle3" in str(names).lower() or "draft_vocab_size" in values


class Eagle3(DraftHead):
    """`vocabulary` has the target's id for each of its outputs. Without it they are the first."""

    def __init__(
        self, target: Decoder, config: ModelConfig, vocabulary: Sequence[int] = ()
    ) -> None:
        for section in ("transformer_layer_config", "eagle_config"):
            config = config.overlaid(config.get(section, dict, {}))
        config.expect("num_hidden_layers", 1)
        config.expect("use_aux_hidden_state", True)
        self._llama = llama = Decoder(config)
        self.config = config
        if (width := config.size("target_hidden_size", llama.hidden_size)) != target.hidden_size:
            raise StartupError(
                f"it reads states of {width}, and the target's are {target.hidden_size}"
            )
        count = target.layer_count
        layers = config.get(TAPS, list, [2, count // 2, count - 3])
        if not layers or any(type(layer) is not int or not 0 <= layer < count for layer in layers):
            raise StartupError(f"{TAPS} is {layers}, and the target has {count} layers")
        super().__init__(target, llama, [_input_of(target, layer) for layer in layers])
        self.given_width += self.state_width
        self.outputs = config.size("draft_vocab_size", self.vocab_size)
        self.vocabulary = vocabulary or range(self.outputs if self.outputs < self.vocab_size else 0)

    def forward(self, tokens: Value, given: Value) -> tuple[Value, Value]:
        llama, config, width = self._llama, self.config, self.state_width
        # One of the two is zeros.
        taps = Columns((range(self.tap_width),))(given)
        own = Columns((range(self.tap_width, self.given_width),))(given)
        if config.get("norm_before_fc", bool, False):
            taps = llama.normed(taps, "model.input_norm")
        x = project(taps, "model.fc", width, own)

        normed = llama.normed(x.start_block(), f"{LAYER}.hidden_norm")
        both = join(llama.normed(llama.embed(tokens), f"{LAYER}.input_layernorm"), normed)
        x = normed if config.get("norm_before_residual", bool, False) else x
        attend = attention.grouped(config, f"{LAYER}.self_attn")
        bias = config.get("attention_bias", bool, False)
        mixed = attend(attention.qkv(attend, both.width, bias)(both))
        x = project(mixed, f"{LAYER}.self_attn.o_proj", width, x, bias=bias)
        normed = llama.normed(x.start_block(), f"{LAYER}.post_attention_layernorm")
        x = llama.mlp(normed, x, 0, f"{LAYER}.mlp")

        normed = llama.normed(x.start_block(), "model.norm")
        logits = Linear.of({"lm_head": self.outputs}, width, min_bits=8)(normed)
        if self.vocabulary:  # the sampler's noise is keyed by the target's ids
            logits = _spread(logits, self.vocabulary, self.vocab_size)
        return normed if config.get("norm_output", bool, False) else x, logits

    def ignores(self, tensor: str) -> bool:
        return tensor.endswith(("d2t", "t2d", "rotary_emb.inv_freq"))


def _input_of(model: Decoder, layer: int) -> Value:
    """The residual stream, as the layer's first norm reads it."""
    prefix = f"{model.layers_name}.{layer}."
    norms = (call for call in model.trace.calls if isinstance(call.op, Norm))
    return next(call.inputs[0] for call in norms if str(call.op.name).startswith(prefix))  # type: ignore[attr-defined]


def _spread(logits: Value, vocabulary: Sequence[int], size: int) -> Value:
    """Puts each output at its token's place. The tokens between take none of the probability."""
    count = min(FILLERS, logits.width)
    halves = Scale(0, activation=SIGMOID)(Columns((range(count),))(logits))  # no op is a constant
    sources = [logits.width + token % count for token in range(size)]
    for output, token in enumerate(vocabulary):
        sources[token] = output
    runs = []
    for _, run in itertools.groupby(enumerate(sources), lambda pair: pair[1] - pair[0]):
        members = [source for _, source in run]
        runs.append(range(members[0], members[-1] + 1))
    return Columns(tuple(runs))(join(logits, Scale(2 * NEVER)(halves)))
