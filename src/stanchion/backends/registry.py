"""Picks the device and the back end, and makes it. PyTorch is imported only if it is used."""

import logging
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from stanchion.backends.available import ENTRY_POINTS, KERNELS, check_backend, drivers
from stanchion.backends.protocol import Backend
from stanchion.checkpoint.precision import settle
from stanchion.ops import Program
from stanchion.types.errors import StartupError
from stanchion.types.worker import WorkerConfig

log = logging.getLogger(__name__)


def make_backend(program: Program, config: WorkerConfig) -> Backend:
    device, name = config.device, config.backend
    if device == "auto":
        device = "cpu" if name == "native" else best_device()
    if name == "auto":
        name = best_backend(device)
    check_backend(name, device)
    config = settle(config, name, device)
    if name == "native":
        from stanchion.backends.native.backend import NativeBackend

        return NativeBackend(program, config)
    make_kernels = _find_kernels(name)
    from stanchion.backends.device.accelerator import open_accelerator
    from stanchion.backends.device.backend import TensorBackend

    return TensorBackend(program, config, open_accelerator(config), make_kernels)


def best_device() -> str:
    """Importing PyTorch takes seconds, so it is asked only about a device whose driver is here."""
    for kind, package in drivers().items():
        if find_spec(package) is None:
            log.warning("This machine has a %s driver, but no %s to use it with", kind, package)
        elif getattr(import_module(package), kind).is_available():
            return kind
        else:
            log.warning(
                "This machine has a %s driver, but %s %s cannot use it, so the model runs on the "
                "CPU. The driver may be too old for that build; --device cpu hides this",
                *(kind, package, import_module(package).__version__),
            )
    return "cpu"


def best_backend(device: str) -> str:
    if device == "cpu":
        return "native"
    if device != "cuda" or not (find_spec("torch") and find_spec("triton")):
        return "torch"
    import torch

    is_nvidia = torch.cuda.is_available() and not torch.version.hip
    return "triton" if is_nvidia and torch.cuda.get_device_capability() >= (8, 0) else "torch"


def _find_kernels(name: str) -> Any:
    """A MakeKernels, whose own module would import PyTorch."""
    if name in KERNELS:
        module, attribute, _ = KERNELS[name]
        return getattr(import_module(module), attribute)
    from importlib.metadata import entry_points

    try:
        return entry_points(group=ENTRY_POINTS)[name].load()
    except Exception as error:
        raise StartupError(f"the {name} back end cannot be imported: {error}") from None
