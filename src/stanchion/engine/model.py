"""What the engine's own process knows of a model: everything but the weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from stanchion.engine.fingerprint import digest, model_digest
from stanchion.folder import read_json
from stanchion.text.template import ChatTemplate
from stanchion.text.tokenizer import Tokenizer
from stanchion.types import checks
from stanchion.types.config import EngineConfig
from stanchion.types.errors import InvalidRequestError, StartupError
from stanchion.types.sampling import sampling_defaults


@dataclass(frozen=True, slots=True)
class ModelText:
    tokenizer: Tokenizer
    template: ChatTemplate
    eos_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]
    digest: str  # of all the above, and of the weights

    @classmethod
    def load(cls, config: EngineConfig, folder: Path, tokenizer_folder: Path) -> Self:
        tokenizer = Tokenizer(tokenizer_folder)
        own = read_json(folder / "generation_config.json", required=False)
        if config.generation_config in ("auto", "vllm"):
            chosen = own if config.generation_config == "auto" else {}
        else:
            chosen = read_json(Path(config.generation_config) / "generation_config.json")
        defaults = sampling_defaults(chosen, "generation_config.json")
        stated = chosen.get("eos_token_id", own.get("eos_token_id"))
        if stated is None:
            stated = read_json(folder / "config.json").get("eos_token_id")
        eos = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
        try:
            eos_tokens = checks.token_ids("eos_token_id", [id_ for id_ in eos if id_ is not None])
        except InvalidRequestError as error:
            raise StartupError(f"generation_config.json: {error}") from None
        template = ChatTemplate.load(tokenizer_folder, tokenizer, config.chat_template)
        files = model_digest(folder, tokenizer_folder)
        identity = digest(files, template.sources, sorted(eos_tokens), defaults)
        return cls(tokenizer, template, frozenset(eos_tokens), defaults, identity)
