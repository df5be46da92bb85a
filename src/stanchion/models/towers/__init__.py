"""Vision towers: one file for each family, with the way in which its processor sizes an image."""

from stanchion.models.config import ModelConfig
from stanchion.models.towers.gemma4 import Gemma4Tower
from stanchion.models.towers.idefics3 import Idefics3Tower
from stanchion.models.towers.qwen3_vl import Qwen3VlTower, Qwen35Tower
from stanchion.models.towers.tower import VISION, Tower

# By the model_type of the multimodal wrapper.
TOWERS: dict[str, type[Tower]] = {
    "gemma4": Gemma4Tower,
    "idefics3": Idefics3Tower,
    "qwen3_5": Qwen35Tower,
    "qwen3_5_moe": Qwen35Tower,
    "qwen3_vl": Qwen3VlTower,
    "qwen3_vl_moe": Qwen3VlTower,
}


def build_tower(config: ModelConfig) -> Tower | None:
    """From the text model's config. None if only text is served."""
    if VISION not in config:
        return None
    return TOWERS[config.get(VISION, dict)["model_type"]](config)
