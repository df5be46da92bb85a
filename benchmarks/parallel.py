"""Batch throughput of a model split two ways, against one worker, with one thread each.

    python -m benchmarks.parallel [--model NAME] [--requests N] [--rounds N]

It needs two idle cores. There is no HTTP, and every split must give the lone worker's tokens.
"""

import argparse
import random
import statistics
import time
from contextlib import ExitStack
from typing import Any

from stanchion import LLM, SamplingParams

SPLITS: dict[str, dict[str, Any]] = {
    "two stages": {"pipeline_parallel_size": 2},
    "two tensor ranks": {"tensor_parallel_size": 2},
}
# The default step is short, for the sake of streams, and would admit the batch a request at a time.
SETTINGS: dict[str, Any] = {"threads": 1, "device": "cpu", "max_num_batched_tokens": 256}
PROMPT_TOKENS = OUTPUT_TOKENS = 16


def run(llm: LLM, requests: int, seed: int) -> tuple[float, list[list[int]]]:
    """Output tokens a second, and the tokens."""
    rng = random.Random(seed)
    prompts = [
        {"prompt_token_ids": rng.choices(range(100, 10000), k=PROMPT_TOKENS)}
        for _ in range(requests)
    ]
    params = SamplingParams(temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True)
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    rate = requests * OUTPUT_TOKENS / (time.perf_counter() - start)
    return rate, [list(output.outputs[0].token_ids) for output in outputs]


def compare(model: str, splits: dict[str, dict[str, Any]], requests: int, rounds: int) -> None:
    splits = {"one worker": {}, **splits}
    rates: dict[str, list[float]] = {name: [] for name in splits}
    with ExitStack() as cleanup:
        engines = {
            name: cleanup.enter_context(LLM(model, **SETTINGS, **split))
            for name, split in splits.items()
        }
        # The splits take turns, so that a change in the machine's speed falls on them alike.
        for seed in range(rounds):
            results = {name: run(llm, requests, seed) for name, llm in engines.items()}
            for name, (rate, tokens) in results.items():
                assert tokens == results["one worker"][1], f"{name} gave other tokens"
                rates[name].append(rate)
    for name, own in rates.items():
        ratios = [rate / alone for rate, alone in zip(own, rates["one worker"], strict=True)]
        print(
            f"{name:18}{statistics.median(own):6.0f} tokens/s  {statistics.median(ratios):.2f} "
            f"times one worker ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    compare(options.model, SPLITS, options.requests, options.rounds)


if __name__ == "__main__":
    main()
