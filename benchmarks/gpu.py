"""Checks and times the `triton` back end on a GPU.

    PYTHONPATH=src python -m benchmarks.gpu                  # every part
    PYTHONPATH=src python -m benchmarks.gpu repeats gpt-oss-20b
    python -m benchmarks.gpu --serve MODEL --peer http://HOST:PORT
    TRITON_INTERPRET=1 python -m benchmarks.gpu --smoke      # tiny, on the CPU: tests this script

The parts need PyTorch, Triton, transformers and msgspec, 24 GB on the GPU and 16 GB in the
temporary folder, and neither a network nor the C++ kernels. --serve needs `pip install '.[gpu]'`.
Each line of results is saved as it comes. It exits with 1 if a check fails. A missed aim does not.
"""

import argparse
import os
import sys
import time
import traceback
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
import triton

from benchmarks import gpu_attention, gpu_kernels, gpu_model, gpu_worker
from benchmarks.gpu_shapes import SHAPES
from benchmarks.gpu_support import Results, release_memory

PARTS = {
    "repeats": gpu_kernels.repeat_matmuls,
    "draws": gpu_kernels.compare_draws,
    "attention": gpu_attention.run,
    "model": gpu_model.run,
    "worker": gpu_worker.run,
    **{name: partial(gpu_kernels.check_shape, shape) for name, shape in SHAPES.items()},
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--results", type=Path, default="gpu-results.txt", help="to append to")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, in the interpreter")
    parser.add_argument("--serve", metavar="MODEL", help="time a real model, in place of the parts")
    parser.add_argument("--peer", metavar="URL", help="another server of that model, to race")
    parser.add_argument("--flags", default="", help="for stanchion serve, as in --flags='-tp 2'")
    parser.add_argument("--failed", type=int, default=0, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {', '.join(sorted(unknown))}")
    if options.serve and options.parts:
        parser.error("--serve runs no parts")
    if not options.serve and (options.peer or options.flags):
        parser.error("--peer and --flags go with --serve")
    return options


def main() -> None:
    options = parse_options()
    if not options.smoke and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU")
    if options.smoke and not triton.knobs.runtime.interpret:
        sys.exit("--smoke needs TRITON_INTERPRET=1")
    parts = {name: PARTS[name] for name in options.parts or PARTS}
    if options.serve:
        from benchmarks import gpu_race  # which needs all of Stanchion installed

        parts = {options.serve: partial(gpu_race.run, options.serve, options.flags, options.peer)}

    results = Results(options.results, options.failed)
    versions = ", ".join(f"{m.__name__} {m.__version__}" for m in (torch, triton))
    results.write(f"{'The CPU' if options.smoke else torch.cuda.get_device_name()}, {versions}")
    while parts:
        results.write(name := next(iter(parts)))
        release_memory()
        start, has_raised = time.perf_counter(), False
        try:
            parts.pop(name)(results, options.smoke)
        except Exception:
            results.check(False, traceback.format_exc())
            has_raised = True
        results.report(f"took {time.perf_counter() - start:.0f} s")
        if has_raised and parts:
            start_afresh(list(parts), options, results.failures)
    results.write(f"{results.failures} checks failed")
    sys.exit(results.failures > 0)


def start_afresh(parts: list[str], options: argparse.Namespace, failures: int) -> NoReturn:
    """After a fault in a kernel, every call to the GPU fails until the process ends."""
    flags = [f"--results={options.results}", f"--failed={failures}", *["--smoke"] * options.smoke]
    os.execv(sys.executable, [sys.executable, "-m", "benchmarks.gpu", *parts, *flags])


if __name__ == "__main__":
    main()
