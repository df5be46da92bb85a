"""The part of benchmarks/gpu.py that checks and times a whole model of Qwen2.5-7B's shape."""

import random
import tempfile
import time
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import torch

from benchmarks.gpu_support import (
    MEMORY_SHARE,
    Engine,
    Replies,
    Results,
    best_seconds,
    clock,
    random_model,
)
from stanchion.checkpoint.identity import identify
from stanchion.models import build_model
from stanchion.ops import costs
from stanchion.ops.sections import head_start
from stanchion.types.config import Speculation
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, Sampler
from stanchion.types.worker import WorkerConfig

AIM = 0.8


def shape(
    layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocabulary: int
) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


@dataclass(frozen=True)
class Sizes:
    device: str
    dtype: str
    qwen: dict[str, Any]
    long_prompt: int
    prompt: int
    reply: int
    batches: tuple[int, ...]
    matmul: int
    copied_bytes: int


FULL = Sizes(
    device="cuda",
    dtype="bfloat16",
    qwen=shape(28, 3584, 18944, 28, 4, 152064),
    long_prompt=2048,
    prompt=256,
    reply=128,
    batches=(1, 16, 64),
    matmul=8192,
    copied_bytes=1 << 31,
)
SMOKE = Sizes("cpu", "float16", shape(1, 32, 48, 2, 1, 64), 12, 4, 3, (1, 2), 64, 1024)


class Benchmark:
    def __init__(self, sizes: Sizes, folder: str, results: Results) -> None:
        self.sizes, self.folder = sizes, folder
        self.check, self.report = results.check, results.report
        self.dtype, self.vocab_size = getattr(torch, sizes.dtype), sizes.qwen["vocab_size"]
        self.scored = self.tokens(sizes.long_prompt // 3)
        self.prompts = [self.tokens(sizes.prompt, seed) for seed in range(sizes.batches[-1])]

    def tokens(self, count: int, seed: int = 0) -> list[int]:
        return random.Random(seed).choices(range(self.vocab_size), k=count)

    def run(self) -> None:
        self.measure_device()
        self.run_transformers()
        self.identity, sizes = identify(self.folder), self.sizes
        worker = WorkerConfig(
            self.identity, sizes.dtype, None, None, "triton", sizes.device, MEMORY_SHARE
        )
        engine = self.start(worker)
        self.check_scores(engine)
        together = self.check_bits(engine)
        self.time_decode(engine)
        self.time_prefill(engine)
        self.time_throughput(engine)
        del engine
        if self.sizes.device == "cuda":  # nothing else has graphs
            eager, _ = self.start(replace(worker, graph_sizes=())).run(self.mixed_requests())
            self.check(eager == together, "graphs give the bits of eager launches")

    def start(self, worker: WorkerConfig) -> Engine:
        sizes, start = self.sizes, time.perf_counter()
        tokens = sizes.batches[-1] * (sizes.prompt + sizes.reply + 16) + 4 * sizes.long_prompt
        engine = Engine(worker, self.vocab_size, tokens, sizes.long_prompt + sizes.reply)
        seconds = time.perf_counter() - start
        self.report(f"started and self-checked in {seconds:.0f} s on {engine.device.description}")
        return engine

    def measure_device(self) -> None:
        size, device = self.sizes.matmul, self.sizes.device
        source, target = torch.zeros(2, self.sizes.copied_bytes, dtype=torch.uint8, device=device)
        self.bandwidth = 2 * len(source) / best_seconds(lambda: target.copy_(source))
        a, b = torch.randn(2, size, size, dtype=self.dtype, device=device)
        self.matmul_rate = 2 * size**3 / best_seconds(lambda: a @ b.T)
        self.report(f"a copy reads and writes {self.bandwidth / 1e9:.4g} GB/s")
        self.report(f"PyTorch multiplies {size}-square matrices at {self.matmul_rate:.3g} FLOP/s")

    @torch.no_grad()
    def run_transformers(self) -> None:
        """Leaves the checkpoint, its scores in 16 and in 32 bits, and the time of `generate`."""
        sizes = self.sizes
        model = random_model("qwen2", sizes.qwen, sizes.device, self.dtype)
        model.save_pretrained(self.folder)
        ids, prompts = (torch.tensor(x, device=sizes.device) for x in ([self.scored], self.prompts))

        def generate(count: int) -> float:
            start, mask = clock(), torch.ones_like(prompts)
            lengths = {"min_new_tokens": count, "max_new_tokens": count}
            model.generate(prompts, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)
            return clock() - start

        def scores() -> torch.Tensor:
            logprobs = model(ids, use_cache=False).logits[0, :-1].float().log_softmax(-1)
            return logprobs.gather(1, ids[0, 1:, None])[:, 0].cpu()

        def widen(module: torch.nn.Module, *_: object) -> None:
            module.float()

        def narrow(module: torch.nn.Module, *_: object) -> None:
            module.to(self.dtype)

        generate(2)
        self.generate_seconds, self.their_scores = generate(sizes.reply), scores()
        # One module at a time is in float32, since the whole model may not fit.
        for module in model.modules():
            if list(module.parameters(recurse=False)):
                module.register_forward_pre_hook(widen)
                module.register_forward_hook(narrow)
        self.exact_scores = scores()

    def check_scores(self, engine: Engine) -> None:
        ours, theirs = (
            (scores - self.exact_scores).abs().mean().item()
            for scores in (engine.scores(self.scored), self.their_scores)
        )
        text = f"logprobs are {ours:.2g} from float32 on average; transformers' are {theirs:.2g}"
        self.check(ours <= 1.5 * theirs + 1e-4, text)

    def mixed_requests(self) -> list[Request]:
        long, reply = self.sizes.long_prompt, max(3, self.sizes.reply // 8)
        warm = Sampler(seed=1, temperature=0.8, top_k=40, top_p=0.9, repetition_penalty=1.1)
        return [
            Request(self.tokens(length), sampler, reply, top_logprobs=2)
            for length in (long, long // 2 - 1, long // 4 + 1, 1)
            for sampler in (GREEDY, warm)
        ]

    def check_bits(self, engine: Engine) -> Replies:
        requests = self.mixed_requests()
        alone = tuple(engine.run([request], runs_ahead=False)[0][0] for request in requests)
        together, _ = engine.run(requests)
        self.check(together == alone, "a batch, with steps overlapped, gives the bits of solo runs")
        settings = {"step_tokens": self.sizes.long_prompt // 7 + 2, "prefix_caching": True}
        chunked, _ = engine.run(requests, speculation=Speculation(3, 1, 2), **settings)
        self.check(chunked == alone, "so do small chunks, with the prefix cache and speculation on")
        return together

    def time_decode(self, engine: Engine) -> None:
        sizes, device, group = self.sizes, engine.device, engine.device.cache_groups[0]
        table = self.vocab_size * sizes.qwen["hidden_size"] * self.dtype.itemsize  # is not read
        for batch in sizes.batches:
            _, times = engine.run([Request(p, GREEDY, sizes.reply) for p in self.prompts[:batch]])
            # From when the last prompt is done until the first reply is, every step is full.
            full = [moment for moment in times[0] if moment >= times[-1][0]]
            full = full if len(full) > 1 else times[0]
            seconds = (full[-1] - full[0]) / (len(full) - 1)
            cached = batch * (sizes.prompt + sizes.reply / 2) * group.page_bytes / group.page_size
            share = (device.weight_bytes - table + cached) / seconds / self.bandwidth
            self.report(
                f"decode of {batch}: {1000 * seconds:.2f} ms a step, {batch / seconds:.0f} "
                f"tokens/s, {share:.0%} of the bandwidth (aim: {AIM:.0%})"
            )

    def time_prefill(self, engine: Engine) -> None:
        length, trace = self.sizes.long_prompt, build_model(self.identity.config).trace
        requests = [Request(self.tokens(length, seed), GREEDY, 1) for seed in range(3)]
        seconds = best_seconds(lambda: engine.run(requests), repeats=2) / len(requests)
        flops = length * costs.flops(trace.calls[: head_start(trace)], length // 2)
        self.report(
            f"prefill of {length}: {length / seconds:.0f} tokens/s, "
            f"{flops / seconds / self.matmul_rate:.0%} of PyTorch's matmul rate (aim: {AIM:.0%})"
        )

    def time_throughput(self, engine: Engine) -> None:
        sizes, start = self.sizes, clock()
        engine.run([Request(prompt, GREEDY, sizes.reply) for prompt in self.prompts])
        tokens, seconds = len(self.prompts) * sizes.reply, clock() - start
        self.report(
            f"{len(self.prompts)} requests of {sizes.prompt} in and {sizes.reply} out: "
            f"{tokens / seconds:.0f} tokens/s; generate in transformers {version('transformers')} "
            f"gives {tokens / self.generate_seconds:.0f}"
        )


def run(results: Results, is_smoke: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Benchmark(SMOKE if is_smoke else FULL, folder, results).run()
