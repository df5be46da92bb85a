"""One file for each architecture. A model sees only the op protocol."""

from collections.abc import Callable, Mapping
from typing import Any

from stanchion.models.config import ModelConfig
from stanchion.models.deepseek import DeepseekV2, DeepseekV3
from stanchion.models.llama import Llama
from stanchion.models.mistral import Mistral
from stanchion.models.qwen2 import Qwen2
from stanchion.models.qwen3 import Qwen3
from stanchion.models.qwen3_moe import Qwen3Moe
from stanchion.ops.protocol import Model
from stanchion.types.errors import StartupError

ARCHITECTURES: dict[str, Callable[[ModelConfig], Model]] = {
    "DeepseekV2ForCausalLM": DeepseekV2,
    "DeepseekV3ForCausalLM": DeepseekV3,
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
}


def build_model(values: Mapping[str, Any]) -> Model:
    """The model that a config.json describes."""
    config = ModelConfig(values)
    names = config.get("architectures", list, [])
    for name in names:
        if str(name) in ARCHITECTURES:
            return ARCHITECTURES[name](config)
    named = names[0] if names else f"(none named; model_type is {values.get('model_type')})"
    raise StartupError(f"unsupported architecture {named}; supported: {', '.join(ARCHITECTURES)}")
