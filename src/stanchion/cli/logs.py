"""Where the log goes, and how much it says."""

import logging
import os

from stanchion.types.errors import StartupError

LEVEL = "VLLM_LOGGING_LEVEL"
LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def set_up_logging() -> None:
    """Libraries stay at WARNING, since some of them log bodies and keys below it."""
    level = os.environ.get(LEVEL, "").strip().upper() or "INFO"
    if level not in logging.getLevelNamesMapping():
        raise StartupError(f"{LEVEL} must be one of {', '.join(LEVELS)}, got {level!r}")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%m-%d %H:%M:%S")
    logging.getLogger("stanchion").setLevel(level)
