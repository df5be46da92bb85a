"""Turns a race's results into the table and the chart of docs/performance.md.

python -m benchmarks.report race.jsonl docs/race.svg
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import pyplot

from benchmarks.workloads import WORKLOADS

Results = dict[tuple[str, str], dict[str, dict[str, Any]]]  # by model and format, then workload


def read(path: Path) -> Results:
    """A later row replaces an earlier one."""
    results: Results = {}
    for row in map(json.loads, path.read_text().splitlines()):
        results.setdefault((row["model"], row["format"]), {})[row["workload"]] = row
    return results


def cell(row: dict[str, Any] | None) -> str:
    if row is None:
        return ""
    is_steady = "of ceiling" in row and row["rounds"] > 1  # one reading of the ceiling is too noisy
    share = f", {row['of ceiling']:.0%}" if is_steady else ""
    return f"**{row['ratio']:.2f}** ({row['ours']:.0f}{share})"


def table(results: Results) -> str:
    lines = [["Model", *WORKLOADS], ["---"] * (1 + len(WORKLOADS))]
    for (model, format), rows in results.items():
        cells = [cell(rows.get(name)) for name in WORKLOADS]
        lines.append([f"{model}, {format}", *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(results: Results, path: Path) -> None:
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 3.4), layout="constrained")
    formats = [format for model, format in results if model == "135M"]
    width = 0.84 / len(formats)
    for place, format in enumerate(formats):
        ratios = [results["135M", format][name]["ratio"] for name in WORKLOADS]
        places = [index + (place + 0.5) * width - 0.42 for index in range(len(ratios))]
        bars = axes.bar(places, ratios, 0.93 * width, label=format)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, label="The best peer")
    axes.set_xticks(range(len(WORKLOADS)), list(WORKLOADS))
    axes.set(ylabel="Times the best peer's tokens a second", title="SmolLM2-135M-Instruct")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(
        path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
    )


if __name__ == "__main__":
    raced = read(Path(sys.argv[1]))
    print(table(raced))
    chart(raced, Path(sys.argv[2]))
