"""Idefics3 and SmolVLM: a Llama, under its wrapper's names."""

from stanchion.models.config import ModelConfig
from stanchion.models.decoder import Decoder


class Idefics3(Decoder):
    embedding_name, layers_name = "model.text_model.embed_tokens", "model.text_model.layers"
    final_norm_name = "model.text_model.norm"

    def __init__(self, config: ModelConfig) -> None:
        config.expect("model_type", "llama")
        super().__init__(config)
