"""Races Stanchion against llama.cpp and OpenVINO, in turn, through the same workloads.

python -m benchmarks.race --peer LLAMA_CPP/build/bin --openvino ENVIRONMENT [--results race.jsonl]
"""

import argparse
import json
import random
import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.ceiling import Ceiling, Machine
from benchmarks.models import REAL, folder_of
from benchmarks.peer import PEER_FORMATS, serve_llama_cpp, serve_openvino
from benchmarks.serving import serve
from benchmarks.workloads import WORKLOADS, Workload

PEERS = {"llama.cpp": serve_llama_cpp, "OpenVINO": serve_openvino}
OUTPACED = 1.4  # a peer that another beats by this much sits out the workload's later rounds

Row = dict[str, float]


def race(
    peers: dict[str, Path], model: str, format: str, names: list[str], rounds: int
) -> Iterator[dict[str, Any]]:
    folder = folder_of(model)
    with ExitStack() as stack:
        urls = {
            peer: stack.enter_context(PEERS[peer](place, folder, model, format))
            for peer, place in peers.items()
        }
        ours = {
            label: stack.enter_context(serve(folder, "--disable-log-stats", *flags)).url
            for label, flags in _entrants(format).items()
        }
        for name in names:
            runs = _rounds(WORKLOADS[name], folder, ours, urls, rounds)
            for label in ours:
                row = _medians([run[label] for run in runs])
                if label != "16-bit":
                    del row["of ceiling"]
                yield {"model": model, "format": label, "workload": name, "rounds": rounds} | row


def _entrants(format: str) -> dict[str, tuple[str, ...]]:
    """Our servers' flags."""
    if format != "16-bit":
        return {format: ("--quantization", format)}
    return {format: (), "16-bit, float32 products": ("--product-dtype", "float32")}


def _rounds(
    work: Workload, folder: Path, ours: dict[str, str], peers: dict[str, str], rounds: int
) -> list[dict[str, Row]]:
    runs = [_round(work, folder, ours, peers)]
    first = next(iter(runs[0].values()))
    best = max(first[peer] for peer in peers)
    close = {peer: url for peer, url in peers.items() if first[peer] * OUTPACED > best}
    return runs + [_round(work, folder, ours, close) for _ in range(rounds - 1)]


def _medians(runs: list[Row]) -> dict[str, Any]:
    row = {key: round(statistics.median(r[key] for r in runs if key in r), 2) for key in runs[0]}
    return row | {"ratios": sorted(round(run["ratio"], 2) for run in runs)}


def _round(
    work: Workload, folder: Path, ours: dict[str, str], peers: dict[str, str]
) -> dict[str, Row]:
    """The ceiling is measured each round, since a shared machine's bandwidth drifts."""
    machine, seed = Machine.measure(), random.getrandbits(32)  # new prompts find no warm cache
    rates = {label: work.tokens_per_second(url, seed) for label, url in ours.items()}
    theirs = {peer: work.tokens_per_second(url, seed) for peer, url in peers.items()}
    return {
        label: {
            "ours": rate,
            **theirs,
            "ratio": rate / max(theirs.values()),
            "of ceiling": rate / work.best_rate(Ceiling(folder, machine)),
            "GB/s": machine.bytes_per_second / 1e9,
            "GFLOP/s": machine.flops / 1e9,
        }
        for label, rate in rates.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="the folder with llama-server")
    parser.add_argument("--openvino", type=Path, help="an environment with OpenVINO GenAI")
    parser.add_argument("--model", choices=[*REAL, "7B-widths", "Qwen3.5-0.8B"], default="135M")
    parser.add_argument("--formats", nargs="+", choices=PEER_FORMATS, default=PEER_FORMATS)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="append each row to this file, for the chart")
    given = parser.parse_args()
    places = {"llama.cpp": given.peer, "OpenVINO": given.openvino}
    peers = {peer: place for peer, place in places.items() if place}
    if not peers:
        parser.error("a race needs --peer, --openvino or both")
    for format in given.formats:
        for row in race(peers, given.model, format, given.only, given.rounds):
            print(json.dumps(row), flush=True)
            if given.results:
                with given.results.open("a") as file:
                    print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
