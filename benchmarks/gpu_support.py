"""Random checkpoints, and a driver for the real scheduler and runner, for benchmarks/gpu.py."""

import gc
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from stanchion.core.config import SchedulerConfig
from stanchion.core.scheduler import Scheduler
from stanchion.types.cache import CacheShape
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, Drawn, Step
from stanchion.types.worker import Device, WorkerConfig
from stanchion.worker.runner import Runner

MEMORY_SHARE = 0.1  # each part sizes its own cache, so this need only pass the start-up check

Replies = tuple[list[Drawn], ...]
Times = tuple[list[float], ...]


def random_model(kind: str, shape: dict[str, Any], device: str, dtype: torch.dtype) -> Any:
    import transformers  # which the `gpu` extra lacks, and most parts do without

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **shape)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


class Results:
    """Prints lines, and saves each at once, since a fault on a GPU can end the process."""

    def __init__(self, path: Path, failures: int = 0) -> None:
        self._path, self.failures = path, failures

    def write(self, line: str) -> None:
        print(line, flush=True)
        with self._path.open("a") as file:
            print(line, file=file)

    def check(self, passed: bool, text: str) -> None:
        self.failures += not passed
        self.write(f"{'ok    ' if passed else 'FAILED'} {text}")

    def report(self, text: str) -> None:
        self.write(f"       {text}")


def release_memory() -> None:
    """An earlier engine or model must leave the device before another measures it."""
    gc.collect()
    torch.cuda.empty_cache()


def plan_steps(device: Device, vocab_size: int, tokens: int, max_length: int) -> SchedulerConfig:
    groups = device.cache_groups
    return SchedulerConfig(
        cache=CacheShape(groups, tuple(group.pages_for(tokens) for group in groups), max_length),
        vocab_size=vocab_size,
        max_sequences=256,
        step_tokens=device.step_tokens,
        balance_rows=device.balance_rows,
        steps_in_flight=2,
        runs_ahead=True,
        prefix_caching=False,
    )


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def best_seconds(work: Callable[[], object], repeats: int = 10) -> float:
    work()
    times = []
    for _ in range(repeats):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)


class Engine:
    """What the server's worker runs, with two steps in flight, less the sockets and the text."""

    def __init__(
        self, config: WorkerConfig, vocab_size: int, cache_tokens: int, max_length: int
    ) -> None:
        release_memory()
        self.runner = Runner(config)
        self.device = self.runner.load()
        self.config = plan_steps(self.device, vocab_size, cache_tokens, max_length)
        self.runner.allocate(self.config.cache)

    def run(self, requests: list[Request], **settings: Any) -> tuple[Replies, Times]:
        """Each request's Drawn, and the time at which each of those came back."""
        scheduler, in_flight = Scheduler(replace(self.config, **settings)), deque()
        results = {scheduler.add(request): ([], []) for request in requests}
        while True:
            while len(in_flight) < 2 and (works := scheduler.schedule()):
                step = Step([w.span for w in works], [draw for w in works for draw in w.draws])
                in_flight.append((works, self.runner.queue(step)))
            if not in_flight:
                return tuple(zip(*results.values(), strict=True))
            works, drawn = in_flight.popleft()
            scheduler.commit(works, drawn)
            for update in scheduler.take_updates():
                if update.error:
                    raise update.error
                rows, times = results[update.sequence]
                rows += update.prompt_scores + update.tokens
                times += [time.perf_counter()] * (len(rows) - len(times))

    def scores(self, ids: list[int]) -> torch.Tensor:
        (rows,), _ = self.run([Request(ids, GREEDY, max_tokens=0, prompt_logprobs=0)])
        return torch.tensor([row.logprob for row in rows])
