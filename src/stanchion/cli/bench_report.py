"""A benchmark's figures, under the names that `vllm bench serve` gives them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "total_token_throughput": "Total token throughput (tok/s)",
}
LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token, after the first",
    "itl": "Inter-token latency",
    "e2el": "End-to-end latency",
}
STATISTICS = {"mean": "Mean", "median": "Median", "p99": "P99"}
WIDTH = 50


@dataclass(slots=True)
class Timing:
    """One request, with its times in seconds since it was sent."""

    input_tokens: int
    output_tokens: int = 0
    arrivals: list[float] = field(default_factory=list)  # of each event that brought tokens
    error: str | None = None


def summarise(timings: Sequence[Timing], duration: float) -> dict[str, Any]:
    good = [timing for timing in timings if timing.error is None]
    inputs, outputs = sum(t.input_tokens for t in good), sum(t.output_tokens for t in good)
    figures: dict[str, Any] = {
        "completed": len(good),
        "failed": len(timings) - len(good),
        "duration": duration,
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(good) / duration,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
        "errors": sorted({timing.error for timing in timings if timing.error}),
    }
    longer = [t for t in good if t.output_tokens > 1]
    samples = {
        "ttft": [t.arrivals[0] for t in good],
        "tpot": [(t.arrivals[-1] - t.arrivals[0]) / (t.output_tokens - 1) for t in longer],
        "itl": [later - earlier for t in good for earlier, later in pairwise(t.arrivals)],
        "e2el": [t.arrivals[-1] for t in good],
    }
    for name, seconds in samples.items():
        values = [np.mean(seconds), *np.percentile(seconds, (50, 99))] if seconds else [None] * 3
        for statistic, value in zip(STATISTICS, values, strict=True):
            figures[f"{statistic}_{name}_ms"] = None if value is None else 1000 * float(value)
    return figures


def table(figures: dict[str, Any]) -> str:
    def row(label: str, value: float | None) -> str:
        shown = f"{value:.2f}" if isinstance(value, float) else "-" if value is None else value
        return f"{label + ':':{WIDTH - 12}}{shown:>12}"

    lines = [f"{' Serving Benchmark Result ':=^{WIDTH}}"]
    lines += [row(label, figures[key]) for key, label in TOTALS.items()]
    for name, title in LATENCIES.items():
        lines.append(f"{title:-^{WIDTH}}")
        for statistic, label in STATISTICS.items():
            lines.append(row(f"{label} {name.upper()} (ms)", figures[f"{statistic}_{name}_ms"]))
    return "\n".join([*lines, "=" * WIDTH, *(f"Error: {error}" for error in figures["errors"])])
