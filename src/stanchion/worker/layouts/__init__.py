"""How checkpoints store a linear module: one file for each quantisation method."""

from pathlib import Path
from typing import Any

from stanchion.folder import read_json
from stanchion.models.config import ModelConfig
from stanchion.types.errors import StartupError
from stanchion.worker.checkpoint import Checkpoint
from stanchion.worker.layouts.ascend import DESCRIPTION, Ascend
from stanchion.worker.layouts.floats import Layout
from stanchion.worker.layouts.fp8 import BlockFp8
from stanchion.worker.layouts.packed import Awq, Gptq

METHODS = {"awq": Awq, "gptq": Gptq, "fp8": BlockFp8}


def recognise(folder: Path, config: dict[str, Any], checkpoint: Checkpoint) -> Layout:
    """The layout that the folder's own files describe."""
    if (folder / DESCRIPTION).exists():
        return Ascend(checkpoint, read_json(folder / DESCRIPTION))
    settings = ModelConfig(config).get("quantization_config", dict, {})
    for older in ("quant_config.json", "quantize_config.json"):
        if not settings and (settings := read_json(folder / older, required=False)):
            settings.setdefault("quant_method", "awq" if "w_bit" in settings else "gptq")
    if not settings:
        return Layout(checkpoint)
    method = str(settings.get("quant_method")).lower()
    if method not in METHODS:
        supported = ", ".join([*METHODS, Ascend.method])
        raise StartupError(f"the quantisation method {method} is not supported; use {supported}")
    layout: Layout = METHODS[method](checkpoint, ModelConfig(settings))
    return layout
