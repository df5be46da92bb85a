"""The host's time for a step of 256 streams with a repetition penalty, at several contexts.

    python -m benchmarks.gpu_host
    mkdir /tmp/old && git archive e895f42 | tar -x -C /tmp/old
    python -m benchmarks.gpu_host --against /tmp/old

It needs no GPU; `gpu_host_steps` says what stands in for one. Each checkout and context has a
process of its own, and they take turns at steps, so that all meet the same load.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.gpu_host_steps import VOCABULARY
from benchmarks.gpu_model import shape
from benchmarks.gpu_support import random_model

ROOT = Path(__file__).parents[1]
TURNS = 24


def start(checkout: Path, module: str, *arguments: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-m", f"benchmarks.{module}", *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def take_turn(process: subprocess.Popen[str], line: str = "") -> list[dict[str, Any]]:
    assert process.stdin and process.stdout
    print(line, file=process.stdin, flush=True)
    return list(json.loads(process.stdout.readline()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", type=Path, help="a checkout of e895f42, or one like this")
    parser.add_argument("--contexts", type=int, nargs="+", default=[512, 4096, 16384])
    arguments = parser.parse_args()
    runs = [
        (checkout, context)
        for checkout in filter(None, (ROOT, arguments.against))
        for context in arguments.contexts
    ]
    with TemporaryDirectory() as model, ExitStack() as stack:
        sizes = shape(1, 16, 16, 2, 1, VOCABULARY)
        random_model("qwen2", sizes, "cpu", torch.float32).save_pretrained(model)
        processes = [
            stack.enter_context(start(root, "gpu_host_steps", model, str(context)))
            for root, context in runs
        ]
        turns = [list(map(take_turn, processes)) for _ in range(1 + TURNS)][1:]  # one warms up
    print("checkout  context  engine, ms  worker, ms  message, KiB  operations")
    for index, (checkout, context) in enumerate(runs):
        steps = [step for turn in turns for step in turn[index]]
        middle = {name: median(step[name] for step in steps) for name in steps[0]}
        print(
            f"{'this' if checkout == ROOT else 'other':8} {context:8} "
            f"{1000 * middle['engine']:11.2f} {1000 * middle['worker']:11.2f} "
            f"{middle['bytes'] / 1024:13.0f} {middle['operations']:11.0f}"
        )


if __name__ == "__main__":
    main()
