"""The parts of benchmarks/gpu.py that need no checkpoint: every kernel, at real widths."""

from functools import partial
from unittest import mock

import numpy as np
import torch

from benchmarks.gpu_shapes import WHOLE_ROWS, RandomWeights, Shape
from benchmarks.gpu_support import MEMORY_SHARE, Results, best_seconds, release_memory
from stanchion.backends.device.accelerator import open_accelerator
from stanchion.backends.device.backend import TensorBackend
from stanchion.backends.device.kernels import Kernels, MakeKernels
from stanchion.backends.device.sampling import draw_tokens, read_results
from stanchion.backends.device.weights import Weights
from stanchion.backends.torch.kernels import TorchKernels
from stanchion.backends.triton import matmul
from stanchion.backends.triton.kernels import TritonKernels
from stanchion.checkpoint.matrices import MXFP4, NVFP4, Format
from stanchion.checkpoint.source import Delta
from stanchion.ops import SILU, Linear, costs
from stanchion.types.adapters import COSTLY_TARGETS
from stanchion.types.cache import CacheShape
from stanchion.types.moves import NO_SLOT
from stanchion.types.step import AXES, SAMPLE, Draw, Drawn, Sampler, Span
from stanchion.types.worker import WorkerConfig

QUANTISED = Format("int4", 128), Format("int8", WHOLE_ROWS), Format("fp8", 128), NVFP4, MXFP4
# Temperature, top-k, top-p and min-p: each takes another way through the pick.
CUTS = (0, 0, 1, 0), (1, 0, 1, 0), (1, 0, 0.9, 0), (1, 20, 0.9, 0), (1, 0, 1, 0.05)
# Making random weights takes the host's time, and more of these would reach no other code.
FEWER = dict.fromkeys(("n_routed_experts", "num_experts", "num_local_experts"), 16)
FEWER |= {"vocab_size": 4096}
# So that the prompt has keys at all three distances.
FEWER |= {"dual_chunk_attention_config": {"chunk_size": 1024, "local_size": 124}}
TINY = (
    dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"), 32)
    | dict.fromkeys(("num_attention_heads", "num_experts_per_tok", "num_local_experts"), 2)
    | {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 4}
    | dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"), 32)
    | {"qk_rope_head_dim": 8, "index_head_dim": 16, "index_n_heads": 2}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "mamba_num_heads": 2, "n_groups": 1}
)


def repeat_matmuls(results: Results, is_smoke: bool) -> None:
    """A race in a kernel spoils a few sums in millions, which no average would show."""
    device, dtype = ("cpu", torch.float16) if is_smoke else ("cuda:0", torch.bfloat16)
    size, repeats, row_counts = (32, 2, (1,)) if is_smoke else (8192, 2000, (1, 64, 2048))
    kernels, plain = (make(torch.device(device), dtype) for make in (TritonKernels, TorchKernels))
    linears = [
        Linear.of({"down": size}, size),
        Linear.of({"gate": size, "up": size}, size, activation=SILU, gated=True),
    ]
    for format in QUANTISED:
        weights = Weights(RandomWeights(format), torch.device(device), dtype, lambda: None)
        differing, worst, rates = torch.zeros((), dtype=torch.int64, device=device), 0.0, []
        for matrix, rows in ((weights.linear(own), n) for own in linears for n in row_counts):
            # Inputs that FP8 holds, so that its tensor cores meet the same ones as PyTorch.
            x = torch.randn(rows, 1, size).to(torch.float8_e4m3fn).to(dtype).to(device)
            arguments = x, matrix, torch.float32
            first, wanted = kernels.linear(*arguments), plain.linear(*arguments)
            worst = max(worst, ((first - wanted).abs().max() / wanted.abs().max()).item())
            for _ in range(repeats):
                differing += (kernels.linear(*arguments) != first).any()
            seconds = best_seconds(lambda own=arguments: kernels.linear(*own), min(repeats, 10))
            rates.append(f"{1e6 * seconds:.0f}")
        groups = "whole rows" if format.group == WHOLE_ROWS else f"groups of {format.group}"
        name, count = f"{format.kind} in {groups}", repeats * len(rates)
        results.check(not differing, f"{name}: {differing} of {count} repeats have other bits")
        results.check(worst < 0.03, f"{name}: at most {worst:.2g} of the range from PyTorch")
        results.report(f"microseconds at {row_counts} rows, plain, then gated: {', '.join(rates)}")


def compare_draws(results: Results, is_smoke: bool) -> None:
    """The penalties and the pick, on histories in which many lanes count one token at once."""
    device, rows, size, length = (
        ("cpu", len(CUTS), 50, 40) if is_smoke else ("cuda", 256, 152064, 4096)
    )
    config = WorkerConfig(None, "float16", 1, None, "triton", device, MEMORY_SHARE)
    accelerator = open_accelerator(config)
    rng, draws = np.random.default_rng(0), []
    logits = torch.from_numpy(rng.normal(0, 3, (rows, size)).astype(np.float32))
    for row, own in enumerate(logits):
        history = rng.choice(own.topk(40).indices.numpy(), length).astype(np.int32).tobytes()
        cuts = CUTS[row % len(CUTS)]
        sampler = Sampler(row, 0, *cuts, 1.2, 20 / length, 0.5, length // 2)
        draws.append(Draw(sampler, length, SAMPLE, 0, history, b""))
    logits, inputs = logits.to(device), torch.zeros(rows, dtype=torch.int32, device=device)
    kernels = TritonKernels(accelerator.device, torch.float16)

    def drawn(kernels: Kernels, own: slice) -> list[Drawn]:
        _, table = draw_tokens(kernels, accelerator, logits[own], inputs[own], draws[own])
        return read_results(table.cpu().numpy(), draws[own])

    batch, plain = (
        drawn(each, slice(rows)) for each in (kernels, TorchKernels(logits.device, torch.float16))
    )
    equal = sum(
        (a.token, a.rank) == (b.token, b.rank) and abs(a.logprob - b.logprob) < 1e-4
        for a, b in zip(batch, plain, strict=True)
    )
    results.check(equal == rows, f"{equal} of {rows} draws give PyTorch's token, rank and logprob")
    alone = [drawn(kernels, slice(row, row + 1))[0] for row in range(rows)]
    results.check(alone == batch, "each draw has the same bits alone")
    ours = partial(draw_tokens, kernels, accelerator, logits, inputs, draws)
    results.report(f"{1e6 * best_seconds(ours, 1 if is_smoke else 10):.0f} microseconds for all")


def check_shape(shape: Shape, results: Results, is_smoke: bool) -> None:
    """Starting runs the self-check, which compares graphs with eager launches, experts included."""
    prompt, decodes = (8, 1) if is_smoke else (2500, 40)  # past windows, segments and selections
    states = partial(_hidden_states, shape, prompt=prompt, decodes=decodes, is_smoke=is_smoke)
    plain = states(TorchKernels)
    with mock.patch.object(matmul, "multiplies_fp8", return_value=False):
        _compare(states(TritonKernels), plain, prompt, 0.05, results)
    if shape.format.kind == "fp8":
        results.report("with inputs rounded to FP8, if the chip multiplies that:")
        _compare(states(TritonKernels), plain, prompt, 0.2, results)


def _compare(
    ours: torch.Tensor, plain: torch.Tensor, prompt: int, bound: float, results: Results
) -> None:
    results.check(True, "the self-check passed")
    gaps = (ours - plain).norm(dim=1) / plain.norm(dim=1)
    for name, own in ("prompt", gaps[:prompt]), ("decoded", gaps[prompt:]):
        # Rounding may swap a few rows' experts.
        gap, worst = own.quantile(0.75).item(), own.max().item()
        text = (
            f"three in four {name} rows are within {gap:.2g} of PyTorch, and all within {worst:.2g}"
        )
        results.check(gap < bound and worst < 1, text)


def _hidden_states(
    shape: Shape, make_kernels: MakeKernels, prompt: int, decodes: int, is_smoke: bool
) -> torch.Tensor:
    release_memory()
    sizes, length = FEWER | TINY if is_smoke else FEWER, prompt + decodes
    program, rng = shape.program(sizes), np.random.default_rng(0)
    dtype, device = ("float16", "cpu") if is_smoke else (shape.dtype, "cuda")
    config = WorkerConfig(
        None, dtype, 1, None, make_kernels.__name__, device, MEMORY_SHARE, (1, 32, 512),
        kv_cache_dtype=shape.cache, adapter_slots=shape.adapter_slots,
        adapter_targets=tuple(COSTLY_TARGETS),
    )  # fmt: skip
    backend = TensorBackend(program, config, open_accelerator(config), make_kernels)
    backend.load(RandomWeights(shape.format))
    groups = costs.cache_groups(program.calls, program.calls, 16, backend.cache_type)
    backend.allocate(CacheShape(groups, tuple(g.pages_for(length) for g in groups), length))
    if (slot := shape.adapter_slots - 1) != NO_SLOT:
        linears = [linear for stack in costs.stacks(program.calls) for linear in stack]
        backend.load_adapter(slot, {linear: [_delta(linear, rng)] for linear in linears})
    tokens, states = rng.integers(program.vocab_size, size=length).tolist(), []
    starts = [*range(0, prompt, backend.max_rows), *range(prompt, length)]
    for start, end in zip(starts, [*starts[1:], length], strict=True):
        tables = [list(range(group.first_page(start), group.pages_for(end))) for group in groups]
        joined = [(at, min(end, at + 300)) for at in range(start, end, 400)]
        coordinates = rng.integers(length, size=(end - start, AXES), dtype=np.int32).tobytes()
        span = Span(start, tokens[start:end], tables, 0, joined, coordinates, adapter=slot)
        given = backend.passes.given
        backend.forward([span], None if given is None else _noise(rng, end - start, given.shape[1]))
        states.append(backend.passes.hidden[: end - start].to("cpu", copy=True))
    return torch.cat(states)


def _noise(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    return rng.normal(0, columns**-0.5, (rows, columns)).astype(np.float32)


def _delta(linear: Linear, rng: np.random.Generator) -> Delta:
    rows = linear.stored_rows
    return Delta(range(rows), _noise(rng, 16, linear.inputs), _noise(rng, rows, 16))
