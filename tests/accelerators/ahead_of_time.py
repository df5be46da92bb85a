"""Compiles the Triton kernels for a chip that need not be here, and prints a line of JSON for each.

    python -m tests.accelerators.ahead_of_time 90            # each schedule, at one shape
    python -m tests.accelerators.ahead_of_time 90 --all      # every shape and tile height

The real back end runs one layer of each real model on PyTorch's meta device, so the kernels get
the arguments that they would on a GPU. That device has no data: a pass that waited for it to
read a value would raise.
"""

import argparse
import json
import re
import subprocess
import tempfile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from stanchion.models import build_model
from stanchion.ops.formats import Format, Slice, whole_row
from stanchion.ops.tensors.accelerator import Processor
from stanchion.ops.tensors.cache import make_layers
from stanchion.ops.tensors.inventory import Inventory
from stanchion.ops.tensors.passes import Passes
from stanchion.ops.tensors.weights import Weights
from stanchion.ops.triton.chip import Chip
from stanchion.ops.triton.kernels import TritonKernels
from stanchion.types.config import CacheShape
from stanchion.types.step import GREEDY, SAMPLE, Draw, Span

# The A100, the L40S and the H100.
CHIPS = {80: Chip(80, 108, 163 << 10), 89: Chip(89, 142, 99 << 10), 90: Chip(90, 132, 227 << 10)}
CACHE = CacheShape(1 << 16, 16, 1 << 20)


def config(architecture, hidden, inner, heads, kv_heads, vocabulary, **more):
    return more | {
        "architectures": [f"{architecture}ForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "num_hidden_layers": 2,  # the last one's MLP sees only the scored rows
    }


DUAL_CHUNK = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
QWEN_7B = config("Qwen2", 3584, 18944, 28, 4, 152064)
DEEPSEEK_R1 = config(
    *("DeepseekV3", 7168, 18432, 128, 128, 129280),
    **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
    first_k_dense_replace=0,
)
# A config, the activations' type, and the kind and group of the weights (-1: whole rows).
MODELS = {
    "Qwen2.5-7B": (QWEN_7B, torch.bfloat16, "bfloat16", 0),
    "Qwen2.5-7B-1M": (
        QWEN_7B | {"dual_chunk_attention_config": DUAL_CHUNK},
        *(torch.bfloat16, "bfloat16", 0),
    ),
    "danube3-4b": (
        config("Mistral", 3840, 10240, 32, 8, 32000, sliding_window=4096),
        *(torch.bfloat16, "bfloat16", 0),
    ),
    "Qwen3-32B-W8A8": (
        config("Qwen3", 5120, 25600, 64, 8, 151936, head_dim=128),
        *(torch.bfloat16, "int8", -1),
    ),
    "DeepSeek-R1": (DEEPSEEK_R1, torch.bfloat16, "fp8", 128),
    "DeepSeek-R1-AWQ": (DEEPSEEK_R1, torch.float16, "int4", 64),
}
ONLY_WITH_ALL = {
    "Qwen2.5-7B-int4": (QWEN_7B, torch.bfloat16, "int4", 32),
    "Qwen2.5-7B-float32": (QWEN_7B, torch.float32, "float32", 0),
}


class NoWeights:
    """A WeightSource with formats and biases, and no values to copy."""

    def __init__(self, kind, group):
        self.kind, self.group = kind, group

    def format(self, linear):
        if linear.min_bits > 4:
            return Format("bfloat16")
        return Format(self.kind, whole_row(linear.inputs) if self.group < 0 else self.group)

    def slices(self, linear):
        if linear.parts[0].name.endswith("kv_b_proj"):  # which is cut into heads on the host
            yield Slice.of_floats(np.zeros((linear.stored_rows, linear.inputs), np.float16))

    def bias(self, linear):
        return np.zeros(linear.stored_rows, np.float32) if linear.bias else None

    def norm(self, norm):
        return np.zeros(norm.width, np.float32), None

    def vector(self, name):
        return np.zeros(DEEPSEEK_R1["n_routed_experts"], np.float32)


class MetaDevice(Processor):
    max_rows = 2048

    def __init__(self):
        super().__init__(threads=1)
        self.device = torch.device("meta")

    def _host_tensor(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)

    def download(self, tensor):
        return None


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def schedule(arguments):
    """What sets one matmul's code apart from another's, other than its sizes."""
    is_gated, is_routed = arguments["STORED"] > arguments["OUTPUTS"], arguments["pairs"] is not None
    named = (arguments[name] for name in ("KIND", "HEIGHT", "SEGMENTS", "SIDE_BY_SIDE"))
    return is_gated, is_routed, *named


def inspect(kernel, tool, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([tool.path, option, file.name], text=True)


def spills_in_hot_loop(kernel):
    """Loads and stores of spilled registers, in the innermost loop that uses tensor cores."""
    code = inspect(kernel, triton.knobs.nvidia.nvdisasm, "--print-code")
    loops = re.findall(r"(?=^(\.L_x_\d+):(.*?)BRA[^;]*`\(\1\))", code, re.DOTALL | re.MULTILINE)
    innermost = min((body for _, body in loops if "MMA" in body), key=len, default=code)
    return len(re.findall(r"\b(LDL|STL)\b", innermost))


def describe(kernel):
    usage, ptx = inspect(kernel, triton.knobs.nvidia.cuobjdump, "-res-usage"), kernel.asm["ptx"]
    spilled = int(re.search(r"STACK:(\d+)", usage)[1])
    return {
        "kernel": kernel.name,
        "shared_memory": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": spilled,
        "hot_spills": spilled and spills_in_hot_loop(kernel),
        "tensor_cores": sorted(set(re.findall(r"\b(wgmma|mma)\.(?:mma_async\.)?sync", ptx))),
        "copies_ahead": "cp.async" in ptx,
        "converts_fp8": "e4m3" in ptx,
    }


def compile_kernels(capability, models, row_counts, every_shape):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    launch, seen = triton.JITFunction.run, set()

    def compile_instead(function, *arguments, grid, warmup, **named):
        if "KIND" in named and "pairs" in named and not every_shape:
            if schedule(named) in seen:
                return
            seen.add(schedule(named))
        kernel = launch(function, *arguments, grid=grid, warmup=True, **named)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            sizes = {k: named[k] for k in ("KIND", "STORED", "INPUTS", "HEIGHT") if k in named}
            print(json.dumps({"model": name, **describe(kernel), **sizes}), flush=True)

    triton.JITFunction.run = compile_instead
    device = MetaDevice()
    for name in models:
        values, dtype, kind, group = (MODELS | ONLY_WITH_ALL)[name]
        model, kernels = build_model(values), TritonKernels(device.device, dtype, CHIPS[capability])
        weights = Weights(NoWeights(kind, group), device.device, dtype, lambda: None)
        layers = make_layers(Inventory(model, weights).attentions, CACHE, weights, kernels)
        passes = Passes(model, device, kernels, weights, layers, CACHE, lambda: None)
        for rows in row_counts:
            passes.forward([Span(4096, [0] * rows, list(range(512)), 1)])
            passes.draw([0], [Draw(GREEDY, 1, SAMPLE, 5, bytes(4), bytes(1 << 15))])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compile the Triton kernels ahead of time.")
    parser.add_argument("capability", type=int, choices=CHIPS)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--model", action="append", choices=MODELS | ONLY_WITH_ALL)
    options = parser.parse_args()
    chosen = options.model or (MODELS | ONLY_WITH_ALL if options.all else MODELS)
    row_counts = (1, 32, 64, 256, 1024, 2048) if options.all else (1, 2048)
    compile_kernels(options.capability, chosen, row_counts, options.all)
