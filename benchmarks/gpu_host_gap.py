"""How long a device idles in each step, while streams verify drafts.

    mkdir /tmp/old && git archive 875261f | tar -x -C /tmp/old
    python -m benchmarks.gpu_host_gap --against /tmp/old

It needs no GPU, but two cores; `gpu_host_device` says what stands in for one. Each checkout has an
engine and a worker process of its own, and they take turns, so that both meet the same load.
"""

import argparse
import json
import subprocess
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from benchmarks.gpu_host import ROOT, start, take_turn
from benchmarks.gpu_host_device import DRAFT_WIDTH, VOCABULARY
from benchmarks.gpu_model import shape
from benchmarks.gpu_support import random_model


def compare(engines: list[subprocess.Popen[str]], streams: int, turns: int) -> str:
    rounds = [[take_turn(engine, str(streams)) for engine in engines] for _ in range(turns)]
    middles = [[median(step["idle"] for step in steps) * 1000 for steps in each] for each in rounds]
    tokens = [median(step["tokens"] for step in steps) / streams for steps in rounds[-1]]
    columns = [median(own) for own in zip(*middles, strict=True)]
    line = "".join(f"{idle:10.2f}{count:8.1f}" for idle, count in zip(columns, tokens, strict=True))
    ratios = sorted(own / other for own, *others in middles for other in others if other)
    return line + (f"{median(ratios):7.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})" if ratios else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", type=Path, help="a checkout of 875261f, or one like this")
    parser.add_argument("--methods", nargs="+", default=["none", "ngram", "draft_model"])
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    print(
        "method     streams  idle, ms  tokens"
        + "  other's  tokens  ratio" * bool(arguments.against)
    )
    with TemporaryDirectory() as target, TemporaryDirectory() as draft:
        for folder, width in (target, 2 * DRAFT_WIDTH), (draft, DRAFT_WIDTH):
            sizes = shape(1, width, 16, 2, 1, VOCABULARY)
            random_model("qwen2", sizes, "cpu", torch.float32).save_pretrained(folder)
        for method in arguments.methods:
            asked = {"method": method, "num_speculative_tokens": 3}
            asked |= {"model": draft} if method == "draft_model" else {}
            given = target, str(arguments.context), json.dumps(None if method == "none" else asked)
            with ExitStack() as stack:
                engines = [
                    stack.enter_context(start(root, "gpu_host_engine", *given))
                    for root in filter(None, (ROOT, arguments.against))
                ]
                for streams in arguments.streams:
                    print(f"{method:12}{streams:6}{compare(engines, streams, arguments.turns)}")


if __name__ == "__main__":
    main()
