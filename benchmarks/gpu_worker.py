"""The part of benchmarks/gpu.py that runs a worker process, and kills it in the middle of a run."""

import asyncio
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.gpu_model import FULL, SMOKE
from benchmarks.gpu_support import MEMORY_SHARE, Results, plan_steps, random_model, release_memory
from stanchion.checkpoint.identity import identify
from stanchion.cluster.process import WorkerProcess
from stanchion.core.constraints import BadWords
from stanchion.engine import supervisor
from stanchion.engine.fleet import Fleet
from stanchion.engine.replica import Stream
from stanchion.types.request import Request
from stanchion.types.step import Drawn, Sampler
from stanchion.types.worker import WorkerConfig

# A worker that leaves its process id in the file that its first argument names.
WORKER = """
import os, pathlib, sys
from stanchion.worker.service import main
pathlib.Path(sys.argv[1]).write_text(str(os.getpid()))
main()
"""


def run(results: Results, is_smoke: bool) -> None:
    sizes = SMOKE if is_smoke else FULL
    shape = sizes.qwen | {"num_hidden_layers": min(4, sizes.qwen["num_hidden_layers"])}
    words = BadWords([token, token + 1] for token in range(shape["vocab_size"] - 1))
    requests = [
        Request(
            [seed + 1] * sizes.prompt,
            Sampler(seed=seed, temperature=1, repetition_penalty=1.1, prompt_length=sizes.prompt),
            2 * sizes.reply,
            constraints=(words,) * (seed % 4 == 0),  # whose masks follow their steps
        )
        for seed in range(sizes.batches[-1])
    ]
    with tempfile.TemporaryDirectory() as folder:
        random_model("qwen2", shape, sizes.device, torch.bfloat16).save_pretrained(folder)
        release_memory()
        config = WorkerConfig(
            identify(folder), sizes.dtype, 1, None, "triton", sizes.device, MEMORY_SHARE
        )
        asyncio.run(_serve(results, config, requests, Path(folder) / "worker"))


async def _serve(
    results: Results, config: WorkerConfig, requests: list[Request], pid: Path
) -> None:
    workers = WorkerProcess((sys.executable, "-c", WORKER, str(pid)))
    length = len(requests[0].prompt) + requests[0].max_tokens
    try:
        device = await supervisor.load(workers, config)
        vocab_size = config.model.config["vocab_size"]
        fleet = Fleet(plan_steps(device, vocab_size, len(requests) * (length + 16), length), 1)
        (replica,), has_updates = fleet.replicas, asyncio.Event()
        feeder = supervisor.Supervisor(workers, config, fleet, replica, lambda _: has_updates.set())
        await feeder.bring_up()

        async def generate(kill_after: int | None) -> list[list[Drawn]]:
            replies = {number: [] for number in range(len(requests))}
            for number, request in enumerate(requests):
                fleet.add(Stream(number, request))
            feeder.dispatch()
            while replica.unfinished:
                await has_updates.wait()
                has_updates.clear()
                for output in fleet.take_outputs(replica):
                    replies[output.number] += output.tokens
                if kill_after is not None and max(map(len, replies.values())) >= kill_after:
                    os.kill(int(pid.read_text()), signal.SIGKILL)
                    kill_after = None
            return list(replies.values())

        async with asyncio.TaskGroup() as tasks:
            feeding, first, start = tasks.create_task(feeder.run()), pid.read_text(), time.time()
            calm = await generate(None)
            middle = time.time()
            shaken = await generate(requests[0].max_tokens // 3)
            feeding.cancel()
        results.report(f"{sum(map(len, calm)) / (middle - start):.0f} tokens/s through the socket")
        results.check(
            shaken == calm and pid.read_text() != first,
            f"a new worker ends the replies with the same bits, in {time.time() - middle:.0f} s",
        )
    finally:
        await workers.stop()
