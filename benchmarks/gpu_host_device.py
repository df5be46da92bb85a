"""The worker of `gpu_host_gap`: the real service and `triton` back end, on a clock for a GPU.

A graph's replay keeps that device busy for a fixed time, and waiting for it sleeps. Kernels are not
run, so every token is 0 and every guess is right. A step's first logprob is replaced by the seconds
for which the device has idled so far.
"""

import itertools
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from benchmarks.gpu_host_checkout import find, stand_in_for_a_gpu, use_the_path

VOCABULARY, DRAFT_WIDTH = 64, 16
TARGET_SECONDS, DRAFT_SECONDS = 0.010, 0.002
GRAPH_SIZES = [4**n for n in range(6)]


class Clock:
    def __init__(self) -> None:
        self._free_at = self.idle = 0.0

    def capture(self, work: Any) -> Callable[[], None]:
        is_draft = work.func.__self__.hidden.shape[1] == DRAFT_WIDTH
        return partial(self._occupy, DRAFT_SECONDS if is_draft else TARGET_SECONDS)

    def _occupy(self, seconds: float) -> None:
        now = time.perf_counter()
        self.idle += max(0.0, now - self._free_at) if self._free_at else 0
        self._free_at = max(now, self._free_at) + seconds

    def mark(self) -> Callable[[], None]:
        return partial(_sleep_until, self._free_at)


def _sleep_until(moment: float) -> None:
    if (left := moment - time.perf_counter()) > 0:
        time.sleep(left)


def main() -> None:
    use_the_path()
    stand_in_for_a_gpu("backends.device", GRAPH_SIZES)
    clock, processor = Clock(), find("backends.device.accelerator.Processor")
    processor.capture, processor.mark, processor.balance_rows = clock.capture, clock.mark, 128
    passes: Any = import_module("stanchion.backends.device.passes")
    read_results = passes.read_results
    passes.read_results = lambda table, draws: read_results(table * 0, draws)
    torch: Any = import_module("torch")
    # What no kernel fills is still used as an index.
    torch.empty, torch.empty_like = torch.zeros, torch.zeros_like
    torch.Tensor.new_empty = torch.Tensor.new_zeros

    class Stamping(find("worker.runner.Runner")):
        def queue(self, *given: Any) -> Any:
            results, idle = super().queue(*given), clock.idle
            first = (drawn._replace(logprob=idle) for drawn in itertools.islice(results, 1))
            return itertools.chain(first, results)

    find("worker.service.main")(Stamping)


if __name__ == "__main__":
    main()
