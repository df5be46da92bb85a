"""Times single steps of the native kernels, with no scheduler or server around them.

python -m benchmarks.steps [--model 135M] [--quantization int8] [--threads 1] [--only batch]

With one thread it counts CPU time, so other programs disturb it little.
"""

import argparse
import statistics
import time
from array import array
from dataclasses import replace

import numpy as np

from stanchion.checkpoint.hub import model_folder
from stanchion.checkpoint.identity import identify
from stanchion.checkpoint.source import Delta
from stanchion.ops import Linear
from stanchion.types.cache import CacheShape
from stanchion.types.step import Span
from stanchion.types.worker import WorkerConfig
from stanchion.worker.runner import Runner

PAGE, PAGES, LONGEST = 16, 640, 8192
ADAPTERS, RANK = 8, 16
# Streams, the rows of each, its own cached tokens, and the cached tokens that all share.
STEPS = {
    "single": (1, 1, 80, 0),
    **{f"{rows}-rows": (1, rows, 80, 0) for rows in (2, 3, 4, 6)},
    "batch": (16, 1, 96, 0),
    "adapters": (16, 1, 96, 0),
    "deep": (1, 1, 4096, 0),
    "agents": (8, 1, 48, 1024),
    "mixed": (4, 1, 2176, 0),
    "prefill": (1, 256, 384, 0),
}


def spans_of(streams: int, rows: int, own: int, shared: int) -> list[Span]:
    common, each = shared // PAGE, -(-(own + rows) // PAGE)
    pages = (range(common + i * each, common + (i + 1) * each) for i in range(streams))
    tables = (array("i", [*range(common), *held]) for held in pages)
    return [Span(shared + own, list(range(300, 300 + rows)), [table], 0) for table in tables]


def deltas_of(linear: Linear) -> list[Delta]:
    """One for each module."""
    deltas, start = [], 0
    for rows in (len(part.rows) for part in linear.parts):
        a, b = (np.full(shape, 0.01, np.float32) for shape in ((RANK, linear.inputs), (rows, RANK)))
        deltas.append(Delta(range(start, start + rows), a, b))
        start += rows
    return deltas


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--product-dtype", default="int16")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each step")
    given = parser.parse_args()
    identity = identify(model_folder(given.model, None, None))
    config = WorkerConfig(
        identity, "auto", given.threads, given.quantization, product_dtype=given.product_dtype
    )
    runner = Runner(config)
    runner.allocate(CacheShape(runner.load().cache_groups, (PAGES,), LONGEST))
    backend, clock = runner._backend, time.thread_time if given.threads == 1 else time.perf_counter
    for memory in backend.cache_memory:
        memory[:] = 0x38  # untouched pages would all be one page of zeros
    for name in given.only:
        spans, times = spans_of(*STEPS[name]), list[float]()
        if name == "adapters":
            linears = [call.op for call in runner._program.calls if isinstance(call.op, Linear)]
            for slot in range(ADAPTERS):
                backend.load_adapter(slot, {op: deltas_of(op) for op in linears[:-1]})
            spans = [replace(span, adapter=i % ADAPTERS) for i, span in enumerate(spans)]
        rows = sum(len(span.tokens) for span in spans)
        while sum(times) < given.seconds or len(times) < 3:
            start = clock()
            backend.forward(spans)
            backend._run_head(list(range(rows if rows <= backend.max_draws else 1)))
            times.append(clock() - start)
        print(f"{name}: {1e3 * statistics.median(times):.2f} ms", end="; ", flush=True)
    print()


if __name__ == "__main__":
    main()
