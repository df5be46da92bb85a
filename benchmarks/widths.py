"""Random models with real widths, cut to two layers or one period, and one very long context.

python -m benchmarks.widths [MODEL ... | long] [--rounds 5]
"""

import argparse
import random
import re
import statistics
import time
from pathlib import Path

from benchmarks.ceiling import Ceiling, Machine
from benchmarks.models import folder_of
from benchmarks.serving import Server, serve
from benchmarks.workloads import TOKENS, Workload
from stanchion.checkpoint.config import read_config
from stanchion.models import build_model
from stanchion.ops import costs

DECODE = Workload(requests=1, concurrency=1, prompt=1, output=32)
PREFILL = Workload(requests=1, concurrency=1, prompt=512, output=1)
MODELS = ["DeepSeek-V2-Lite", "Qwen2.5-7B-1M", "Qwen3.5-27B", "Gemma-4-26B", "gpt-oss-20b"]
LONG = 140_000


def memory(server: Server, field: str) -> int:
    status = Path(f"/proc/{server.workers()[0].pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


def real_widths(name: str, rounds: int) -> str:
    folder = folder_of(name)
    calls = build_model(read_config(folder)).trace.calls
    with serve(folder, "--max-model-len", 8192) as server:
        peak = memory(server, "VmHWM") / memory(server, "VmRSS")
        bytes_per_weight = server.metric("stanchion:weight_bytes") / costs.parameters(calls)
        runs = []
        for seed in range(rounds):
            ceiling = Ceiling(folder, Machine.measure(), bytes_per_weight)
            decode, prefill = (w.tokens_per_second(server.url, seed) for w in (DECODE, PREFILL))
            shares = decode / DECODE.best_rate(ceiling), prefill / PREFILL.best_rate(ceiling)
            runs.append((decode, prefill, *shares))
    decode, prefill, read, arithmetic = map(statistics.median, zip(*runs, strict=True))
    cached = 2 * max(cache.row_values for cache in costs.caches(calls) if cache.reach is None)
    return (
        f"{name}: decode {decode:.1f} tokens/s ({read:.0%} of bandwidth), prefill {prefill:.0f} "
        f"({arithmetic:.0%} of the peak rate), {cached} cache bytes a token and full layer, "
        f"load peak {peak:.2f} times the resident size"
    )


def long_context() -> str:
    flags, env = ("--max-model-len", LONG), {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    with serve(folder_of("tiny-dual-chunk"), *flags, env=env) as server:
        server.http.timeout, began, peaks = None, time.perf_counter(), [memory(server, "VmHWM")]
        prompt = random.choices(TOKENS, k=LONG - 8)
        for length in (LONG // 2, LONG - 8):
            usage = server.complete(prompt=prompt[:length], ignore_eos=True)["usage"]
            peaks.append(memory(server, "VmHWM"))
    listed = ", ".join(f"{peak / 1e6:.0f}" for peak in peaks)
    return (
        f"{usage['total_tokens']} tokens in {time.perf_counter() - began:.0f} s; "
        f"the worker's peak at the start, halfway and the end: {listed} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*MODELS, "long"], help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    for name in given.names:
        result = long_context() if name == "long" else real_widths(name, given.rounds)
        print("RESULT", result, flush=True)
