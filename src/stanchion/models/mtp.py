"""Multi-token prediction (MTP): the draft head in DeepSeek's, GLM's and Qwen3.5's checkpoints."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stanchion.models.decoder import Decoder
from stanchion.models.deepseek import DeepseekV3
from stanchion.models.glm import Glm4MoeLite
from stanchion.models.heads import DraftHead
from stanchion.models.qwen3_5 import Qwen35
from stanchion.models.rope import FULL
from stanchion.ops import Value, join, project
from stanchion.types.errors import StartupError

# Makes a family's first layer the kind that its MTP layer is: full attention, and any experts.
FIRST_LAYER = {
    "layer_types": [FULL],
    "mlp_layer_types": ["sparse"],
    "indexer_types": ["full"],
    "mlp_only_layers": [],
    "decoder_sparse_step": 1,
}


class Modules(NamedTuple):
    embedding_norm: str
    state_norm: str
    projection: str
    layer: str
    final_norm: str


QWEN = Modules(
    "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm"
)


def has_mtp(values: Mapping[str, Any]) -> bool:
    return bool(values.get("num_nextn_predict_layers") or values.get("mtp_num_hidden_layers"))


class Mtp(DraftHead):
    """One of the family's own layers, with the target's embedding and output layer.

    `source` is the model whose checkpoint holds it. Of several, the first makes every guess.
    """

    def __init__(self, target: Decoder, source: Decoder) -> None:
        if source.hidden_size != target.hidden_size:
            raise StartupError(
                f"its hidden_size is {source.hidden_size}, and the target's {target.hidden_size}"
            )
        calls = reversed(target.trace.calls)
        final_norm = target.norm(target.final_norm_name, target.hidden_size)
        normed = next(call.output for call in calls if call.op == final_norm)
        super().__init__(target, source, [normed])
        self._modules = _modules(source)
        self._family = type(source)(source.config.overlaid(FIRST_LAYER))
        self._family.layer_count = 1

    def forward(self, tokens: Value, given: Value) -> tuple[Value, Value]:
        family, names = self._family, self._modules
        embedding = family.normed(family.embed(tokens), names.embedding_norm)
        both = join(embedding, family.normed(given, names.state_norm))
        x = project(both, names.projection, family.hidden_size)
        x = family.layer(x.start_block(), 0, names.layer)
        normed = family.normed(x.start_block(), names.final_norm)
        return x if isinstance(family, Glm4MoeLite) else normed, family.logits(normed)

    def ignores(self, tensor: str) -> bool:
        """The rest of the checkpoint, and the layer's copies of the embedding and the output."""
        layer = f"{self._modules.layer}."
        own = tensor.removeprefix(layer)
        is_copy = own.startswith(("embed_tokens.", "shared_head.head."))
        return not tensor.startswith(layer) or is_copy or own.endswith("rotary_emb.inv_freq")


def _modules(model: Decoder) -> Modules:
    if isinstance(model, Qwen35):
        return QWEN
    if not isinstance(model, DeepseekV3):
        raise StartupError("only DeepSeek-V3, GLM and Qwen3.5 have an MTP head that can be used")
    if not model.config.get("num_nextn_predict_layers", int):
        raise StartupError("config.json: num_nextn_predict_layers is 0, so there is no MTP head")
    layer = f"{model.layers_name}.{model.layer_count}"
    return Modules(
        f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.eh_proj", layer, f"{layer}.shared_head.norm"
    )
