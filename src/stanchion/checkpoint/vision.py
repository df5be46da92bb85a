"""Reads what a vision tower and its image processor need from a model's small files."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stanchion.checkpoint.config import Values
from stanchion.checkpoint.folder import read_json
from stanchion.models import pooling
from stanchion.models.config import ModelConfig
from stanchion.models.towers import TOWERS
from stanchion.models.towers.tower import PROCESSOR, VISION
from stanchion.types.errors import InvalidRequestError, StartupError

log = logging.getLogger(__name__)


def with_vision(
    values: Values, folder: Path, overrides: Mapping[str, Any], is_on_cpu: bool = False
) -> Values:
    """Adds to what `read_config` gave, if the model has a tower that is supported and generates."""
    wrapper = read_json(folder / "config.json")
    family = TOWERS.get(str(wrapper.get("model_type")))
    if family is None or wrapper.get("vision_config") is None or pooling.KEY in values:
        return values
    # transformers 5 keeps it with the rest of the processor, and 4 in a file of its own.
    whole = ModelConfig(read_json(folder / "processor_config.json", required=False))
    stated = whole.get("image_processor", dict, {})
    stated = stated or read_json(folder / "preprocessor_config.json", required=False)
    wrapper.pop("text_config", None)
    try:
        values = values | {VISION: wrapper | {PROCESSOR: family.overridden(stated, overrides)}}
        tower = family(ModelConfig(values))
        _ = tower.calls, tower.normalisation  # making them checks the settings
        if is_on_cpu and (smaller := tower.cpu_settings(overrides)):
            log.info("On a CPU, --mm-processor-kwargs defaults to %s", json.dumps(smaller))
            return with_vision(values, folder, {**overrides, **smaller})
    except InvalidRequestError as error:
        raise StartupError(f"the image processor's settings: {error}") from None
    except StartupError as error:
        raise StartupError(f"{error}, in the vision tower (see --language-model-only)") from None
    return values
