"""Picks the device and the back end, and makes it. PyTorch is imported only if it is used."""

import logging
import os
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stanchion.ops.backend import Backend
from stanchion.ops.protocol import Model
from stanchion.types.config import WorkerConfig
from stanchion.types.errors import StartupError

log = logging.getLogger(__name__)

ENTRY_POINTS = "stanchion.backends"
INSTALL = "pip install 'stanchion[gpu]'"

# For each kind of accelerator: files of its driver, the variable that hides it, and its package.
ACCELERATORS = {
    "cuda": (("/dev/nvidiactl", "/dev/dxg"), "CUDA_VISIBLE_DEVICES", "torch"),
    "npu": (("/dev/davinci_manager",), "ASCEND_RT_VISIBLE_DEVICES", "torch_npu"),
}
# For each back end on PyTorch: its kernels, and the packages that they need.
KERNELS = {
    "torch": ("stanchion.ops.torch.kernels", "TorchKernels", ("torch",)),
    "triton": ("stanchion.ops.triton.kernels", "TritonKernels", ("torch", "triton")),
}


def make_backend(model: Model, config: WorkerConfig) -> Backend:
    device, name = config.device, config.backend
    if device == "auto":
        device = "cpu" if name == "native" else best_device()
    if name == "auto":
        name = best_backend(device)
    if name == "native":
        if device != "cpu":
            raise StartupError(f"--backend native runs on the CPU, not on --device {device}")
        from stanchion.ops.native.backend import NativeBackend

        return NativeBackend(model, config)
    make_kernels = _find_kernels(name)
    from stanchion.ops.tensors.accelerator import open_accelerator
    from stanchion.ops.tensors.backend import TensorBackend

    config = replace(config, backend=name, device=device)
    return TensorBackend(model, config, open_accelerator(config), make_kernels)


def best_device() -> str:
    """Importing PyTorch takes seconds, so it is asked only about a device whose driver is here."""
    for kind, (files, variable, package) in ACCELERATORS.items():
        if os.environ.get(variable) in ("", "-1") or not any(Path(f).exists() for f in files):
            continue
        if find_spec(package) is None:
            log.warning("This machine has a %s driver, but no %s to use it with", kind, package)
        elif getattr(import_module(package), kind).is_available():
            return kind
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
        module, attribute, packages = KERNELS[name]
        _require(name, *packages)
        return getattr(import_module(module), attribute)
    from importlib.metadata import entry_points

    plugins = entry_points(group=ENTRY_POINTS)
    if name not in plugins.names:
        known = ", ".join(["native", *KERNELS, *sorted(plugins.names)])
        raise StartupError(f"there is no back end named {name}; there are {known}")
    _require(name, "torch")
    try:
        return plugins[name].load()
    except Exception as error:
        raise StartupError(f"the {name} back end cannot be imported: {error}") from None


def _require(backend: str, *packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise StartupError(f"the {backend} back end needs {package}: {INSTALL}")
