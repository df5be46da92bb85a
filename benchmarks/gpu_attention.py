"""The part of benchmarks/gpu.py that races attention against PyTorch's fused kernel."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu_shapes import RandomWeights
from benchmarks.gpu_support import MEMORY_SHARE, Results, best_seconds, release_memory
from stanchion import ops
from stanchion.backends.device.accelerator import Accelerator, open_accelerator
from stanchion.backends.device.adapters import Adapters
from stanchion.backends.device.batch import BatchPacker, Bounds
from stanchion.backends.device.binding import Binder
from stanchion.backends.device.layers import Layers
from stanchion.backends.device.weights import Weights
from stanchion.backends.triton.kernels import TritonKernels
from stanchion.checkpoint.matrices import Format
from stanchion.ops import costs
from stanchion.types.cache import CacheShape
from stanchion.types.step import Span
from stanchion.types.worker import WorkerConfig

AIM = 1.3
PAGE_SIZE = 16
# Sequences, the length of each, and the rows to compute: all of them, or the last.
LOADS = (1, 2048, 2048), (8, 256, 256), (1, 16384, 1), (64, 4096, 1)
SMOKE_LOADS = (1, 16, 16), (2, 32, 1)


def run(results: Results, is_smoke: bool) -> None:
    device, dtype = ("cpu", torch.float16) if is_smoke else ("cuda", torch.bfloat16)
    heads, kv_heads, size = (4, 2, 8) if is_smoke else (28, 4, 128)  # Qwen2.5-7B's
    op = ops.Attention("keys", heads, kv_heads, size, ops.ScoreScale(size**-0.5), ops.NO_ROPE)
    release_memory()
    config = WorkerConfig(None, "float16", 1, None, "triton", device, MEMORY_SHARE)
    accelerator = open_accelerator(config)
    noise, graphs = partial(torch.randn, dtype=dtype, device=accelerator.device), []

    def seconds(work: Callable[[], Tensor]) -> float:
        """From a graph, since a decode is shorter than its launches. Their pool needs one alive."""
        graphs.append(accelerator.capture(work) if accelerator.can_capture else work)
        return best_seconds(graphs[-1], 1 if is_smoke else 20)

    for count, length, rows in SMOKE_LOADS if is_smoke else LOADS:
        given = noise(count, rows, heads, size), *noise(2, count, length, kv_heads, size)
        paged, fused = _paged(accelerator, op, *given), _fused(*given)
        wanted = fused().flatten().float()
        gap = ((paged().flatten() - wanted).norm() / wanted.norm()).item()
        name = f"{rows} rows of {length}, in a batch of {count}"
        results.check(gap < 0.02, f"{name}: within {gap:.2g} of PyTorch")
        first, repeats = paged(), 1 if is_smoke else 500
        differing = sum((paged() != first).any() for _ in range(repeats))
        results.check(not differing, f"{differing} of {repeats} repeats have other bits")
        ours, theirs = seconds(paged), seconds(fused)
        results.report(
            f"{1e6 * ours:.0f} microseconds, {ours / theirs:.2f} times PyTorch's (aim: {AIM})"
        )


def _paged(
    accelerator: Accelerator, op: ops.Attention, queries: Tensor, keys: Tensor, values: Tensor
) -> Callable[[], Tensor]:
    """As in a pass, so it also stores its rows' keys and values."""
    (count, length), rows, dtype = keys.shape[:2], queries.shape[1], keys.dtype
    qkv = torch.cat([queries, keys[:, -rows:], values[:, -rows:]], 2).view(count * rows, -1).float()
    trace, kernels = ops.Trace(op, qkv.shape[1]), TritonKernels(accelerator.device, dtype)
    groups = costs.cache_groups(trace.calls, trace.calls, PAGE_SIZE, "float16")
    tables = torch.arange(count * length // PAGE_SIZE).view(count, -1)
    cache = CacheShape(groups, (tables.numel(),), length)
    weights = Weights(RandomWeights(Format("bfloat16")), accelerator.device, dtype, lambda: None)
    layers = Layers(cache, dtype, weights, kernels.tile_limits)
    adapters = Adapters(weights, trace.calls, 0, 0)
    attend = Binder(kernels, weights, layers, adapters, lambda: None).bind(trace)
    for part, known in zip("kv", (keys, values), strict=True):
        layers.caches[op.name, part].view_as(known).copy_(known)
    packer = BatchPacker(len(qkv), list(layers.tilings), cache)
    spans = [Span(length - rows, [0] * rows, [table], 0) for table in tables.tolist()]
    packed = packer.pack(spans, Bounds(1))
    return partial(attend, packer.view(*accelerator.upload(packed.integers), packed), qkv)


def _fused(queries: Tensor, keys: Tensor, values: Tensor) -> Callable[[], Tensor]:
    by_head = [x.transpose(1, 2).contiguous() for x in (queries, keys, values)]
    attend = partial(scaled_dot_product_attention, is_causal=queries.shape[1] > 1, enable_gqa=True)
    return lambda: attend(*by_head).transpose(1, 2)
