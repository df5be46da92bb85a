"""The mode of benchmarks/gpu.py that serves a real model, and races another server of it."""

import json
import random
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.gpu_support import Results

COMMAND = (sys.executable, "-m", "stanchion")
# Requests at once, requests in all, and the tokens in and out of each.
LOADS = {"single": (1, 8, 256, 256), "prefill": (4, 32, 4096, 1), "batch": (128, 512, 512, 256)}
SMOKE_LOADS = {"single": (1, 1, 4, 2)}


def run(model: str, flags: str, peer: str | None, results: Results, is_smoke: bool) -> None:
    with _serving(model, flags) as url:
        for name, load in (SMOKE_LOADS if is_smoke else LOADS).items():
            seed = random.getrandbits(31)  # or the peer's cache would have the last run's prompts
            ours = _tokens_a_second(url, model, seed, *load)
            results.report(f"{name}, with seed {seed}: {ours:.0f} tokens/s, in and out")
            if peer:
                theirs = _tokens_a_second(peer, model, seed, *load)
                results.report(f"the peer gives {theirs:.0f}, so the ratio is {ours / theirs:.2f}")


@contextmanager
def _serving(model: str, flags: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, place = f"http://127.0.0.1:{port}", ("--host=127.0.0.1", f"--port={port}")

    def is_up() -> bool:
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with subprocess.Popen([*COMMAND, "serve", model, *place, *shlex.split(flags)]) as server:
        try:
            while not is_up():
                if server.poll() is not None:
                    raise RuntimeError(f"the server exited with status {server.returncode}")
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()


def _tokens_a_second(
    url: str, model: str, seed: int, width: int, count: int, given: int, reply: int
) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "result.json"
        flags = {
            "base-url": url,
            "tokenizer": model,
            "max-concurrency": width,
            "num-prompts": count,
            "seed": seed,
        }
        flags |= {"random-input-len": given, "random-output-len": reply, "result-filename": path}
        command = [*COMMAND, "bench", "serve", *(f"--{key}={v}" for key, v in flags.items())]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(path.read_text())["total_token_throughput"]
