"""Random checkpoints, and a driver for the real scheduler and runner, for benchmarks/gpu.py."""

import gc
import json
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from stanchion.core.scheduler import Scheduler
from stanchion.types.config import CacheShape, SchedulerConfig, WorkerConfig
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, Drawn, Step
from stanchion.worker.runner import Runner

PAGE_SIZE = 16

Replies = tuple[list[Drawn], ...]
Times = tuple[list[float], ...]


def random_model(kind: str, shape: dict[str, Any], device: str, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **shape)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def store_as_fp8(folder: Path) -> None:
    """Rewrites a small checkpoint in DeepSeek's layout."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name].float()
        scale, blocks = weight.abs().max().item() / 440, [-(-n // 128) for n in weight.shape]
        tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full(blocks, scale)
    save_file(tensors, path)
    layout = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": layout}
    (folder / "config.json").write_text(json.dumps(config))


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
        gc.collect()  # an earlier engine or model must leave the device first
        torch.cuda.empty_cache()
        self.runner = Runner(config)
        self.device = self.runner.load()
        cache = CacheShape(-(-cache_tokens // PAGE_SIZE), PAGE_SIZE, max_length)
        self.runner.allocate(cache)
        self.config = SchedulerConfig(
            cache=cache,
            vocab_size=vocab_size,
            max_sequences=256,
            step_tokens=self.device.step_tokens,
            balance_rows=self.device.balance_rows,
            steps_in_flight=2,
            runs_ahead=True,
            prefix_caching=False,
        )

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
            for work in works:
                scheduler.commit(work, [next(drawn) for _ in work.draws])
            for update in scheduler.take_updates():
                if update.error:
                    raise update.error
                rows, times = results[update.sequence]
                rows += update.prompt_scores + update.tokens
                times += [time.perf_counter()] * (len(rows) - len(times))

    def scores(self, ids: list[int]) -> torch.Tensor:
        (rows,), _ = self.run([Request(ids, GREEDY, max_tokens=0, prompt_logprobs=0)])
        return torch.tensor([row.logprob for row in rows])
