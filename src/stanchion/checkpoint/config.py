"""Reads config.json, and the files that add to it, as one flat set of values."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from stanchion.checkpoint.folder import read_json
from stanchion.checkpoint.pooler import read_pooler
from stanchion.models import pooling
from stanchion.models.config import ModelConfig
from stanchion.types.pooling import PoolingFlags

Values = dict[str, Any]

# What a multimodal wrapper may state in place of its text model, or over it.
OUTER_KEYS = ("quantization_config", "dtype", "torch_dtype", "eos_token_id", "bos_token_id")
NO_FLAGS = PoolingFlags()


def read_config(
    folder: Path, max_model_len: int | None = None, flags: PoolingFlags = NO_FLAGS
) -> Values:
    """The text model's settings. However it is quantised, `quantization_config` says so."""
    values = _unwrapped(read_json(folder / "config.json"))
    values["quantization_config"] = _quantisation(folder, ModelConfig(values))
    values["max_model_len"] = max_model_len
    values.pop(pooling.KEY, None)
    if pooler := read_pooler(folder, values, flags):
        values[pooling.KEY] = asdict(pooler)
    return values


def stored_type(values: Values) -> str:
    return str(values.get("dtype") or values.get("torch_dtype"))


def _unwrapped(outer: Values) -> Values:
    if not (text := ModelConfig(outer).get("text_config", dict, {})):
        return outer
    values = text | {key: outer[key] for key in OUTER_KEYS if outer.get(key) is not None}
    levels = ModelConfig(outer), ModelConfig(text)
    values["architectures"] = [name for c in levels for name in c.get("architectures", list, [])]
    values["wrapper_type"] = outer.get("model_type")
    # The levels may disagree. A tie is the safe reading, because a stored head overrules it.
    tie = "tie_word_embeddings"
    if stated := [level.get(tie, bool) for level in levels if tie in level]:
        values[tie] = any(stated)
    return values


def _quantisation(folder: Path, config: ModelConfig) -> Values:
    for path in sorted(folder.glob("quant_model_description*.json")):
        return {"quant_method": "ascend", "description": read_json(path)}
    settings: Values = config.get("quantization_config", dict, {})
    settings = settings or config.get("compression_config", dict, {})
    method = settings.get("quant_method")
    if method is None or str(method).startswith("modelopt"):
        own = ModelConfig(read_json(folder / "hf_quant_config.json", required=False))
        settings = settings | own.get("quantization", dict, {})
        if "quant_algo" in settings:
            return settings | {"quant_method": "modelopt"}
    for older in ("quant_config.json", "quantize_config.json"):
        if not settings and (settings := read_json(folder / older, required=False)):
            settings.setdefault("quant_method", "awq" if "w_bit" in settings else "gptq")
    return settings
