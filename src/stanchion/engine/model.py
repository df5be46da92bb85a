"""What the engine's own process knows of a model: everything but the weights."""

import logging
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, Self

from stanchion.checkpoint.folder import read_json
from stanchion.checkpoint.identity import digest, files_digest
from stanchion.models.pooling import PoolingModel
from stanchion.text.generation_config import FILE, Bans, GenerationConfig
from stanchion.text.template import ChatTemplate
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.config import EngineConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ModelText:
    tokenizer: Tokenizer
    template: ChatTemplate
    eos_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]
    bans: Bans
    digest: str  # of all the above
    pooling: PoolingModel | None = None  # the model, unless it generates

    @classmethod
    def read(
        cls, config: EngineConfig, values: Mapping[str, Any], folder: Path, tokenizer_folder: Path
    ) -> Self:
        """`values` are those of the model's config.json."""
        model_type = values.get("wrapper_type") or values.get("model_type")
        tokenizer = Tokenizer(tokenizer_folder, model_type if tokenizer_folder == folder else None)
        stated = _generation_values(config.generation_config, folder, values)
        generation = GenerationConfig.read(stated)
        if generation.ignored:
            log.warning("Ignoring %s in %s", ", ".join(generation.ignored), FILE)
        ends = {*generation.eos_tokens, tokenizer.eos_token_id}
        eos = sorted(token for token in ends if token is not None)
        defaults, bans = generation.sampling_defaults, generation.bans
        template = ChatTemplate.load(tokenizer_folder, tokenizer, config.chat_template)
        causes = digest(
            files_digest(tokenizer.files), template.sources, eos, defaults, astuple(bans)
        )
        return cls(tokenizer, template, frozenset(eos), defaults, bans, causes)


def _generation_values(source: str, folder: Path, model: Mapping[str, Any]) -> dict[str, Any]:
    """`source` is what --generation-config names. The model's end tokens hold in any case."""
    own = read_json(folder / FILE, required=False)
    chosen = own if source == "auto" else {} if source == "vllm" else read_json(Path(source) / FILE)
    stated = (values.get("eos_token_id") for values in (chosen, own, model))
    return chosen | {"eos_token_id": next((eos for eos in stated if eos is not None), None)}
