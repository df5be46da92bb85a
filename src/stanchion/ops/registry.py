"""Picks the back end and makes it."""

from stanchion.ops.backend import Backend
from stanchion.ops.protocol import Model
from stanchion.types.config import WorkerConfig
from stanchion.types.errors import StartupError


def make_backend(model: Model, config: WorkerConfig) -> Backend:
    if config.backend not in ("auto", "native") or config.device not in ("auto", "cpu"):
        raise StartupError(f"--backend {config.backend} --device {config.device} is not supported")
    from stanchion.ops.native.backend import NativeBackend

    return NativeBackend(model, config)
