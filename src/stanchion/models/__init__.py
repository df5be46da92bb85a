"""One file for each architecture. A model sees only the op protocol."""

from collections.abc import Callable, Mapping
from typing import Any

from stanchion.models.config import ModelConfig
from stanchion.models.llama import Llama
from stanchion.ops.protocol import Model
from stanchion.types.errors import StartupError

ARCHITECTURES: dict[str, Callable[[ModelConfig], Model]] = {
    "LlamaForCausalLM": Llama,
}


def build_model(values: Mapping[str, Any]) -> Model:
    """The model that a config.json describes."""
    config = ModelConfig(values)
    names = config.get("architectures", list, [])
    for name in names:
        if str(name) in ARCHITECTURES:
            if values.get("quantization_config"):
                raise StartupError("quantised checkpoints are not supported")
            return ARCHITECTURES[name](config)
    named = names[0] if names else f"(none named; model_type is {values.get('model_type')})"
    raise StartupError(f"unsupported architecture {named}; supported: {', '.join(ARCHITECTURES)}")
