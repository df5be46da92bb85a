"""Which devices and back ends this host has, as far as that shows without importing them."""

import os
from importlib.util import find_spec
from pathlib import Path

from stanchion.types.errors import StartupError

ENTRY_POINTS = "stanchion.backends"
INSTALL = "in Stanchion's source folder, run pip install '.[gpu]'"

# For each kind of accelerator: files of its driver, the variable that hides it, and its package.
ACCELERATORS = {
    "cuda": (("/dev/nvidiactl", "/dev/dxg"), "CUDA_VISIBLE_DEVICES", "torch"),
    "npu": (("/dev/davinci_manager",), "ASCEND_RT_VISIBLE_DEVICES", "torch_npu"),
}
# For each back end on PyTorch: its kernels, and the packages that they need.
KERNELS = {
    "torch": ("stanchion.backends.torch.kernels", "TorchKernels", ("torch",)),
    "triton": ("stanchion.backends.triton.kernels", "TritonKernels", ("torch", "triton")),
}


def drivers() -> dict[str, str]:
    """The accelerators whose drivers are here and not hidden, each with the package it needs."""
    return {
        kind: package
        for kind, (files, variable, package) in ACCELERATORS.items()
        if os.environ.get(variable) not in ("", "-1") and any(Path(f).exists() for f in files)
    }


def likely_choice(backend: str, device: str) -> tuple[str, str]:
    """What a worker will make of "auto", unless PyTorch finds the accelerator or its driver old."""
    if device == "auto":
        usable = (kind for kind, package in drivers().items() if find_spec(package))
        device = "cpu" if backend == "native" else next(usable, "cpu")
    if backend == "auto":
        has_triton = device == "cuda" and find_spec("triton")
        backend = "native" if device == "cpu" else "triton" if has_triton else "torch"
    return backend, device


def check_backend(backend: str, device: str) -> None:
    """Neither may be "auto"."""
    if backend == "native":
        if device != "cpu":
            raise StartupError(f"--backend native runs on the CPU, not on --device {device}")
        return
    if backend not in KERNELS:
        from importlib.metadata import entry_points

        plugins = entry_points(group=ENTRY_POINTS).names
        if backend not in plugins:
            known = ", ".join(["native", *KERNELS, *sorted(plugins)])
            raise StartupError(f"there is no back end named {backend}; there are {known}")
    for package in KERNELS[backend][2] if backend in KERNELS else ("torch",):
        if find_spec(package) is None:
            raise StartupError(f"the {backend} back end needs {package}; {INSTALL}")
    if device == "npu" and find_spec("torch_npu") is None:
        raise StartupError("--device npu needs torch_npu and CANN")
