"""What offload gains and costs, as ratios to a server without it.

python -m benchmarks.offload
"""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.models import REAL
from benchmarks.serving import Server, serve

PREFIX = 4096
STORE_BYTES = 512 << 20
STREAMS, PROMPT, REPLY = 4, 112, 17
# The cache holds one such prefix, so that a second evicts it.
FLAGS = "--max-model-len", PREFIX + 32, "--num-gpu-blocks-override", PREFIX // 16 + 4


def prompt(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(100, 40_000), k=length)


@contextmanager
def servers(*names: str) -> Iterator[dict[str, Server]]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        flags = {
            "none": (),
            "memory": ("--kv-offloading-size", STORE_BYTES / 2**30),
            "disk": ("--kv-cache-dir", folder, "--kv-cache-dir-bytes", STORE_BYTES),
        }
        yield {n: stack.enter_context(serve(REAL["135M"], *FLAGS, *flags[n])) for n in names}


def first_token(server: Server, seed: int) -> tuple[float, object]:
    start = time.perf_counter()
    choice = server.choice(prompt=prompt(PREFIX + 1, seed), max_tokens=1, logprobs=1)
    return time.perf_counter() - start, choice


def restore(rounds: int) -> None:
    with servers("memory", "disk") as running:
        for name, server in running.items():
            cold = [first_token(server, seed) for seed in (0, 1)]
            warm = [first_token(server, n % 2) for n in range(2 * rounds)]
            assert [choice for _, choice in warm] == [choice for _, choice in cold] * rounds
            share = server.metric("vllm:external_prefix_cache_hits_total") / len(warm) / PREFIX
            computed, restored = min(t for t, _ in cold), statistics.median(t for t, _ in warm)
            print(
                f"RESULT restore from {name}: {computed / restored:.0f} times as fast "
                f"({restored * 1000:.0f} ms against {computed:.2f} s; {share:.0%} restored)",
                flush=True,
            )


def batch_seconds(server: Server, seed: int) -> float:
    prompts = [prompt(PROMPT, seed * STREAMS + n) for n in range(STREAMS)]
    start = time.perf_counter()
    server.complete(prompt=prompts, max_tokens=REPLY, ignore_eos=True)
    return time.perf_counter() - start


def save(rounds: int) -> None:
    """No prompt comes twice, so every page is saved and none is of use.

    A store that is filling takes new memory from the system. A full one reuses its own.
    """
    with servers("none", "memory", "disk") as running:
        ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
        for seed in itertools.count():
            order = random.Random(seed).sample(list(running), len(running))
            seconds = {name: batch_seconds(running[name], seed) for name in order}
            for name in "memory", "disk":
                is_full = running[name].metric("vllm:kv_offload_store_bytes_total") > STORE_BYTES
                phase = "full" if is_full else "filling"
                ratios[name, phase].append(seconds["none"] / seconds[name])
            if len(ratios["disk", "full"]) == rounds:
                break
        for (name, phase), each in sorted(ratios.items()):
            low, middle, high = statistics.quantiles(each)
            print(
                f"RESULT throughput while saving to {name}, {phase}: {middle:.3f} "
                f"(quartiles {low:.3f} to {high:.3f}; {len(each)} rounds)",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["restore", "save"])
    parser.add_argument("--rounds", type=int, default=60)
    arguments = parser.parse_args()
    for part in restore, save:
        if arguments.only in (None, part.__name__):
            part(arguments.rounds)
