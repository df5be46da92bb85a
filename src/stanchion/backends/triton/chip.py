"""What the kernels need to know about the GPU."""

from dataclasses import dataclass
from typing import Self

import torch
import triton

from stanchion.types.errors import StartupError

# A product and a sum fuse only where the compiler happens to see both, which varies by schedule.
UNFUSED = {"enable_fp_fusion": False}
TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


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
        try:
            utilities = triton.runtime.driver.active.utils  # which it compiles now
        except Exception as error:
            raise StartupError(
                "Triton cannot build its launcher, for which it needs a C compiler and Python.h "
                f"(python3-dev); install them, or use --backend torch: {error}"
            ) from None
        limits = utilities.get_device_properties(device.index)
        return cls(10 * gpu.major + gpu.minor, gpu.multi_processor_count, limits["max_shared_mem"])

    @property
    def has_warp_groups(self) -> bool:
        """Four warps share each product, and keep its sums in their registers."""
        return self.capability == 90

    @property
    def has_tensor_memory(self) -> bool:
        """Its tensor cores keep their sums outside the registers."""
        return self.capability // 10 == 10

    @property
    def has_tall_products(self) -> bool:
        """One instruction takes 64 rows, from shared memory. sm_120 has only Ampere's 16."""
        return self.has_warp_groups or self.has_tensor_memory

    @property
    def races_on_register_operands(self) -> bool:
        """Before 3.9, Triton refills a wgmma's left operand while the last one still reads it."""
        return self.has_warp_groups and TRITON_VERSION < (3, 9)

    @property
    def races_on_tensor_memory(self) -> bool:
        """Before 3.8, Triton starts a product over sums that other warps have yet to read."""
        return self.has_tensor_memory and TRITON_VERSION < (3, 8)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89


def padded(size: int) -> int:
    """A block that holds `size` values: a power of two, and wide enough for tensor cores."""
    return max(16, 1 << (size - 1).bit_length())


def blocks(size: int, block: int) -> int:
    return -(-size // block)
