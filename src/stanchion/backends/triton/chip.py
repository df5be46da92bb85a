"""What the kernels need to know about the GPU."""

from dataclasses import dataclass
from typing import Self

import torch
import triton

from stanchion.types.errors import StartupError

# A product and a sum fuse only where the compiler happens to see both, which varies by schedule.
UNFUSED = {"enable_fp_fusion": False}


@dataclass(frozen=True, slots=True)
class Chip:
    capability: int  # 80 for sm_80
    processors: int
    shared_memory: int  # bytes that one program may use

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type == "cpu" and triton.knobs.runtime.interpret:
            return cls(80, 1, 99 << 10)
        if device.type != "cuda" or torch.version.hip:
            raise StartupError(
                "--backend triton needs an NVIDIA GPU; with TRITON_INTERPRET=1 it runs on the "
                "CPU, slowly, for tests"
            )
        gpu = torch.cuda.get_device_properties(device)
        if gpu.major < 8:
            raise StartupError(
                f"--backend triton needs Ampere or later, not a {gpu.name}; use --backend torch"
            )
        limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
        return cls(10 * gpu.major + gpu.minor, gpu.multi_processor_count, limits["max_shared_mem"])

    @property
    def has_warp_groups(self) -> bool:
        """Its tensor cores read shared memory themselves, which spares the registers."""
        return self.capability == 90

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89


def padded(size: int) -> int:
    """A block that holds `size` values: a power of two, and wide enough for tensor cores."""
    return max(16, 1 << (size - 1).bit_length())


def blocks(size: int, block: int) -> int:
    return -(-size // block)
