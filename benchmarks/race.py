"""Races Stanchion against llama.cpp, in turn, through the same workloads.

python -m benchmarks.race --peer LLAMA_CPP/build/bin [--results race.jsonl]
"""

import argparse
import json
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.ceiling import Ceiling, Machine
from benchmarks.models import REAL, folder_of
from benchmarks.peer import PEER_FORMATS, gguf_file, serve_peer
from benchmarks.workloads import WORKLOADS, Workload
from tests.support.server import serve


def race(
    peer: Path, model: str, format: str, names: list[str], rounds: int
) -> Iterator[dict[str, Any]]:
    folder = folder_of(model)
    flags = () if format == "16-bit" else ("--quantization", format)
    with (
        serve_peer(peer, gguf_file(peer, folder, model, format)) as url,
        serve(folder, "--disable-log-stats", *flags) as ours,
    ):
        for name in names:
            runs = [_round(WORKLOADS[name], folder, ours.url, url) for _ in range(rounds)]
            row = {key: round(statistics.median(run[key] for run in runs), 2) for key in runs[0]}
            row["ratios"] = sorted(round(run["ratio"], 2) for run in runs)
            if format != "16-bit":
                del row["of ceiling"]
            yield {"model": model, "format": format, "workload": name, "rounds": rounds} | row


def _round(work: Workload, folder: Path, our_url: str, peer_url: str) -> dict[str, float]:
    """The ceiling is measured each round, since a shared machine's bandwidth drifts."""
    machine, seed = Machine.measure(), random.getrandbits(32)  # new prompts find no warm cache
    ours, theirs = (work.tokens_per_second(url, seed) for url in (our_url, peer_url))
    return {
        "ours": ours,
        "llama.cpp": theirs,
        "ratio": ours / theirs,
        "of ceiling": ours / work.best_rate(Ceiling(folder, machine)),
        "GB/s": machine.bytes_per_second / 1e9,
        "GFLOP/s": machine.flops / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="the folder with llama-server")
    parser.add_argument("--model", choices=[*REAL, "7B-widths"], default="135M")
    parser.add_argument("--formats", nargs="+", choices=PEER_FORMATS, default=PEER_FORMATS)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="append each row to this file, for the chart")
    given = parser.parse_args()
    for format in given.formats:
        for row in race(given.peer, given.model, format, given.only, given.rounds):
            print(json.dumps(row), flush=True)
            if given.results:
                with given.results.open("a") as file:
                    print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
