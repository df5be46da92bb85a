"""One file for each family. A model holds no tensors, and sees only the ops."""

from collections.abc import Mapping
from typing import Any

from stanchion.models import deepseek, glm, lfm2, mistral, pooling, qwen3, qwen3_5
from stanchion.models.bert import Bert, Roberta
from stanchion.models.config import ModelConfig
from stanchion.models.decoder import Decoder
from stanchion.models.gemma3 import Gemma3
from stanchion.models.gemma4 import Gemma4, Gemma4Unified
from stanchion.models.gpt2 import Gpt2
from stanchion.models.gpt_oss import GptOss
from stanchion.models.idefics3 import Idefics3
from stanchion.models.minimax import MiniMaxM2
from stanchion.models.nemotron_h import NemotronH
from stanchion.models.phi3 import Phi3
from stanchion.models.qwen2 import Qwen2
from stanchion.models.qwen3_vl import Qwen3Vl, Qwen3VlMoe
from stanchion.ops import Model
from stanchion.types.errors import StartupError
from stanchion.types.pooling import Task

ARCHITECTURES: dict[str, type[Decoder]] = {
    "DeepseekV2ForCausalLM": deepseek.DeepseekV2,
    "DeepseekV3ForCausalLM": deepseek.DeepseekV3,
    "DeepseekV32ForCausalLM": deepseek.DeepseekV32,
    "Gemma3ForCausalLM": Gemma3,
    "Gemma3ForConditionalGeneration": Gemma3,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4ForConditionalGeneration": Gemma4,
    "Gemma4UnifiedForCausalLM": Gemma4Unified,
    "Gemma4UnifiedForConditionalGeneration": Gemma4Unified,
    "Glm4MoeForCausalLM": glm.Glm4Moe,
    "Glm4MoeLiteForCausalLM": glm.Glm4MoeLite,
    "GlmMoeDsaForCausalLM": glm.Glm5,
    "GPT2LMHeadModel": Gpt2,
    "GptOssForCausalLM": GptOss,
    "Idefics3ForConditionalGeneration": Idefics3,
    "KimiK25ForConditionalGeneration": deepseek.DeepseekV3,
    "Kimi_K25ForConditionalGeneration": deepseek.DeepseekV3,
    "Lfm2ForCausalLM": lfm2.Lfm2,
    "Lfm2MoeForCausalLM": lfm2.Lfm2Moe,
    "LlamaForCausalLM": Decoder,
    "MiniMaxM2ForCausalLM": MiniMaxM2,
    "Ministral3ForCausalLM": mistral.Ministral3,
    "Mistral3ForConditionalGeneration": mistral.Ministral3,
    "MistralForCausalLM": mistral.Mistral,
    "MixtralForCausalLM": mistral.Mixtral,
    "NemotronHForCausalLM": NemotronH,
    "Phi3ForCausalLM": Phi3,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": qwen3.Qwen3,
    "Qwen3MoeForCausalLM": qwen3.Qwen3Moe,
    "Qwen3NextForCausalLM": qwen3_5.Qwen3Next,
    "Qwen3VLForConditionalGeneration": Qwen3Vl,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VlMoe,
    "Qwen3_5ForCausalLM": qwen3_5.Qwen35,
    "Qwen3_5ForConditionalGeneration": qwen3_5.Qwen35,
    "Qwen3_5MoeForCausalLM": qwen3_5.Qwen35Moe,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5.Qwen35Moe,
}
ENCODERS: dict[str, type[Bert]] = {
    "Bert": Bert,
    "Camembert": Roberta,
    "Roberta": Roberta,
    "XLMRoberta": Roberta,
}
# What follows a family's name in an architecture that does not generate.
POOLING_ENDINGS: dict[str, Task] = {
    "ForSequenceClassification": "classify",
    "ForMaskedLM": "embed",
    "ForPreTraining": "embed",
    "TextModel": "embed",
    "Model": "embed",
}


def family_of(values: Mapping[str, Any]) -> tuple[type[Decoder | Bert], Task | None] | None:
    """That of the first architecture that is known, and its task unless that is to generate."""
    for listed in ModelConfig(values).get("architectures", list, []):
        # PyTorch's FSDP renames the class that it wraps, and trainers save that name.
        if (name := str(listed).removeprefix("FSDP")) in ARCHITECTURES:
            return ARCHITECTURES[name], None
        for ending, task in POOLING_ENDINGS.items():
            stem = name.removesuffix(ending)
            decoders = (ARCHITECTURES.get(stem + end) for end in ("ForCausalLM", "LMHeadModel"))
            if stem != name and (
                family := ENCODERS.get(stem) or next(filter(None, decoders), None)
            ):
                return family, task
    return None


def build_model(values: Mapping[str, Any]) -> Model:
    """The model that `read_config` describes."""
    config = ModelConfig(values)
    if (found := family_of(values)) is None:
        names = config.get("architectures", list, [])
        named = names[0] if names else f"(none named; model_type is {values.get('model_type')})"
        encoders = (
            stem + end for stem in ENCODERS for end in ("Model", "ForSequenceClassification")
        )
        supported = ", ".join([*ARCHITECTURES, *encoders])
        raise StartupError(f"unsupported architecture {named}; supported: {supported}")
    backbone = found[0](config)
    model: Model
    if isinstance(backbone, Decoder) and pooling.KEY not in values:
        model = backbone
    else:
        model = pooling.PoolingModel(backbone, pooling.Pooler.of(values[pooling.KEY]))
    _ = model.trace  # tracing checks the config
    return model
