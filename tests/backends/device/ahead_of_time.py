"""Compiles the Triton kernels for a chip that need not be here, and prints a line of JSON for each.

    python -m tests.backends.device.ahead_of_time 90            # each schedule, at one shape
    python -m tests.backends.device.ahead_of_time 90 --all      # every shape and tile height

The real back end runs a few layers of each real model on PyTorch's meta device, so the kernels get
the arguments that they would on a GPU.
"""

import argparse
import json

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu_shapes import SHAPES, RandomWeights
from stanchion.backends.device.layers import FP8
from stanchion.backends.triton.chip import Chip
from stanchion.backends.triton.kernels import TritonKernels
from stanchion.checkpoint.matrices import Slice
from stanchion.types.step import GREEDY, SAMPLE, Draw
from tests.backends.device.machine_code import describe
from tests.backends.device.meta import META, on_meta_device, span_on_first_pages

# The A100, the L40S, the H100, the B200 and the RTX 5090.
CHIPS = {
    80: Chip(80, 108, 163 << 10),
    89: Chip(89, 142, 99 << 10),
    90: Chip(90, 132, 227 << 10),
    100: Chip(100, 148, 227 << 10),
    120: Chip(120, 170, 99 << 10),
}
SIZES = "KIND", "STORED", "INPUTS", "HEIGHT", "SEGMENTS", "KEY_SIZE"


class NoWeights(RandomWeights):
    def slices(self, linear):
        if linear.parts[0].name.endswith("kv_b_proj"):  # which is cut into heads on the host
            yield Slice.of_floats(np.zeros((linear.stored_rows, linear.inputs), np.float16))


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def schedule(name, named):
    """What sets a kernel's code apart from another's of its name, other than its sizes."""
    if name == "_multiply":
        is_gated, is_in_turn = named["STORED"] > named["OUTPUTS"], named["SEGMENTS"] > 1
        is_tall = named["HEIGHT"] == 128  # only then do the sums crowd the registers
        if named["deltas"] is not None:  # which add only to what follows the sums
            return "adapted", is_tall and is_gated, named["experts"] is None, named["SLOTS"] > 1
        if named["KIND"] == "fp8" and is_gated and named["HEIGHT"] == 64:
            return "as crowded as a tall tile, with half its warps"
        return named["KIND"], named["GROUP"] == 16, is_tall and (is_gated, is_in_turn)
    if name == "_attend":
        return tuple(named[size] for size in ("KEY_SIZE", "ROTATIONS", "SELECTED", "GROUP"))
    return named.get("DELTA"), named.get("SIZE"), named.get("deltas") is None


def compile_kernels(capability, models, only, every_shape):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    launch, seen = triton.JITFunction.run, set()

    def compile_instead(function, *arguments, grid, warmup, **named):
        key = function.__name__, schedule(function.__name__, named)
        if (only and function.__name__ not in only) or (key in seen and not every_shape):
            return
        kernel = launch(function, *arguments, grid=grid, warmup=True, **named)
        if kernel.hash not in seen:
            sizes = {size: named[size] for size in SIZES if size in named}
            print(json.dumps({"model": name, **describe(kernel), **sizes}), flush=True)
        seen.update([key, kernel.hash])

    triton.JITFunction.run = compile_instead
    for name in models:
        shape = SHAPES[name]
        dtype, cache_type = getattr(torch, shape.dtype), FP8 if shape.cache == "fp8" else None
        kernels, source = TritonKernels(META, dtype, CHIPS[capability]), NoWeights(shape.format)
        length = 1 << (20 if "dual_chunk_attention_config" in shape.config else 15)
        passes = on_meta_device(
            shape.program(), source, kernels, length, dtype, cache_type, shape.adapter_slots
        )
        for rows in (1, 32, 64, 256, 1024, 2048) if every_shape else (1, 2048, 64):
            passes.forward([span_on_first_pages(passes.cache, 4096, rows)])
            if passes.program.head:
                passes.draw([0], [Draw(GREEDY, 1, SAMPLE, 5, bytes(4), bytes(1 << 15))])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compile the Triton kernels ahead of time.")
    parser.add_argument("capability", type=int, choices=CHIPS)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--model", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--kernel", nargs="+")
    options = parser.parse_args()
    compile_kernels(options.capability, options.model, options.kernel, options.all)
