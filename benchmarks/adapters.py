"""Sixteen streams on eight adapters of rank 16, as a ratio to the same streams on the base model.

python -m benchmarks.adapters [--rounds 5]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.models import REAL
from benchmarks.serving import Server, serve
from stanchion.checkpoint import hub
from stanchion.checkpoint.config import read_config
from stanchion.models import build_model
from stanchion.ops import Linear, costs

MODEL, ADAPTERS, STREAMS, RANK = REAL["135M"], 8, 16, 16


def write_adapter(folder: Path, seed: int) -> None:
    """Random, on every linear module of every layer."""
    model = build_model(read_config(hub.model_folder(MODEL, None, None)))
    random, tensors = np.random.default_rng(seed), {}
    for linear in costs.weights(model.trace.calls, Linear):
        for part in (part for part in linear.parts if ".layers." in part.name):
            for factor, shape in {"A": (RANK, linear.inputs), "B": (part.outputs, RANK)}.items():
                values = 0.02 * random.standard_normal(shape, np.float32)
                tensors[f"base_model.model.{part.name}.lora_{factor}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))


def seconds(server: Server, models: list[str], seed: int) -> float:
    prompts = np.random.default_rng(seed).integers(100, 40_000, (STREAMS, 32)).tolist()
    common = {"max_tokens": 128, "ignore_eos": True}
    requests = [
        common | {"prompt": p, "model": models[i % len(models)]} for i, p in enumerate(prompts)
    ]
    start = time.perf_counter()
    server.choices_at_once(requests)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = range(parser.parse_args().rounds)
    names = [f"adapter-{index}" for index in range(ADAPTERS)]
    ratios = []
    with tempfile.TemporaryDirectory() as root:
        for seed, name in enumerate(names):
            write_adapter(Path(root, name), seed)
        flags = "--enable-lora", "--lora-modules", *(f"{name}={root}/{name}" for name in names)
        with serve(MODEL) as base, serve(MODEL, *flags) as adapted:
            # This also fills the slots.
            replies = [adapted.choice(model=name, logprobs=0) for name in (MODEL, *names)]
            assert len(set(map(str, replies))) == 1 + ADAPTERS
            assert replies[0] == base.choice(logprobs=0)
            for seed in rounds:
                plain, own = seconds(base, [MODEL], seed), seconds(adapted, names, seed)
                print(f"base {plain:.2f} s, adapters {own:.2f} s", flush=True)
                ratios.append(plain / own)
    print(f"RESULT {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
