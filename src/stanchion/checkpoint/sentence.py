"""Reads the files in which sentence-transformers says what surrounds a model."""

import json
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from stanchion.checkpoint.folder import is_present, read_json, why_unreadable
from stanchion.models.config import ModelConfig
from stanchion.models.pooling import DENSE_ACTIVATIONS, Dense
from stanchion.types.errors import StartupError
from stanchion.types.pooling import Mode

log = logging.getLogger(__name__)

MODULES, SETTINGS = "modules.json", "config_sentence_transformers.json"
TEXT_SETTINGS = "sentence_*_config.json"  # named for the family, in the oldest folders
DENSE_WEIGHTS = "model.safetensors"
MODULE_SETTINGS = "[0-9]_*/config.json"
FILES = [MODULES, SETTINGS, TEXT_SETTINGS, MODULE_SETTINGS]

ORDER = re.compile(r"Transformer( LogitScore| Pooling( Dense)*( Normalize)?)?")
MODES: dict[str, Mode] = {"cls": "first", "mean": "mean", "lasttoken": "last"}
# Older files have a switch for each mode. Their vectors are joined in this order.
SWITCHES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


@dataclass(slots=True)
class SentenceFiles:
    is_cross_encoder: bool = False
    activation: str | None = None  # a cross-encoder's, as PyTorch names it
    max_length: int | None = None
    lower_case: bool = False
    modes: list[str] = field(default_factory=list)  # as the library names them
    dense: list[Dense] = field(default_factory=list)
    normalises: bool = False
    answers: list[int] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """A folder without them gives the defaults."""
        settings, files = _settings(folder, SETTINGS, required=False), cls()
        settings.expect("model_type", "SentenceTransformer", "CrossEncoder")
        files.is_cross_encoder = settings.get("model_type", str, "") == "CrossEncoder"
        files.activation = settings.get("activation_fn", str, "") or None
        path = min(folder.glob(TEXT_SETTINGS), default=None)
        text = _settings(folder, path.name) if path else ModelConfig({})
        files.max_length = text.optional_size("max_seq_length")
        files.lower_case = text.get("do_lower_case", bool, False)
        _warn_of_unapplied(settings, text, files.is_cross_encoder)
        modules = _modules(folder)
        if not modules and (unlisted := sorted(folder.glob(MODULE_SETTINGS))):
            log.warning(
                "%s is ignored, since no %s lists it, so the vectors may be wrong; "
                "restore that file, or set pooling_type in --pooler-config",
                unlisted[0],
                MODULES,
            )
        if modules and not ORDER.fullmatch(kinds := " ".join(kind for kind, _ in modules)):
            raise StartupError(
                f"{MODULES} lists {kinds}; only Transformer, Pooling, Dense and Normalize, "
                "in that order, or Transformer and LogitScore are supported"
            )
        for kind, name in modules:
            files._add(folder, kind, name)
        return files

    def _add(self, folder: Path, kind: str, name: str) -> None:
        if kind in ("Transformer", "Normalize"):
            self.normalises = kind == "Normalize"
            return
        config = _settings(folder, f"{name}/config.json")
        if kind == "Pooling":
            self.modes = _modes(config)
        elif kind == "Dense":
            self.dense.append(_dense(config, folder, name))
        else:
            keys = ["true_token_id", *["false_token_id"] * ("false_token_id" in config)]
            self.answers = [config.get(key, int) for key in keys]


def _warn_of_unapplied(settings: ModelConfig, text: ModelConfig, is_cross_encoder: bool) -> None:
    """As in vLLM, a text is embedded as it is sent. The library does more with these set."""
    is_chat = text.has_entry("modality_config", "message") and not is_cross_encoder
    for is_set, does, remedy in (
        (is_chat, "puts each text in the chat template", "send it as a user's message"),
        ("default_prompt_name" in settings, "adds a prompt", "write it into each text"),
        ("truncate_dim" in settings, "cuts its vectors", "set dimensions"),
        (
            text.has_entry("processing_kwargs", "text"),
            "has processing_kwargs",
            "set --max-model-len and truncate_prompt_tokens",
        ),
    ):
        if is_set:
            log.warning("For this model sentence-transformers %s; to match it, %s", does, remedy)


def lists_pooling(folder: Path) -> bool:
    return any(kind in ("Pooling", "LogitScore") for kind, _ in _modules(folder))


def dense_files(folder: Path) -> list[str]:
    return [f"{name}/{DENSE_WEIGHTS}" for kind, name in _modules(folder) if kind == "Dense"]


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each one's class and folder."""
    path = folder / MODULES
    try:
        listed: Any = json.loads(path.read_bytes()) if is_present(path) else []
        modules = [(each["type"].rpartition(".")[2], str(each["path"])) for each in listed]
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {why_unreadable(path, error)}") from None
    except (TypeError, KeyError, AttributeError):
        raise StartupError(f"{path} must list modules, each with a type and a path") from None
    for _, name in modules:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise StartupError(f"{path} names a module outside its folder: {name}")
    return [(kind, name) for kind, name in modules if kind != "Dropout"]


def _settings(folder: Path, name: str, required: bool = True) -> ModelConfig:
    return ModelConfig(read_json(folder / name, required), name)


def _modes(config: ModelConfig) -> list[str]:
    if "pooling_mode" in config:
        return [str(mode) for mode in config.one_or_more("pooling_mode")]
    modes = [m for key, m in SWITCHES.items() if config.get(f"pooling_mode_{key}", bool, False)]
    return modes or ["mean"]


def _dense(config: ModelConfig, folder: Path, name: str) -> Dense:
    config.expect("use_residual", False)
    config.expect("module_input_name", "sentence_embedding")
    activation = config.get("activation_function", str, "Tanh").rpartition(".")[2]
    if activation not in DENSE_ACTIVATIONS:
        raise StartupError(f"{name}/config.json: the activation {activation} is not supported")
    if not (folder / name / DENSE_WEIGHTS).exists():
        raise StartupError(
            f"{folder / name} has no {DENSE_WEIGHTS}; if its weights are pickled, "
            "save the model again with sentence-transformers"
        )
    bias = config.get("bias", bool, True)
    return Dense(f"{name}/linear", config.size("out_features"), bias, activation)
