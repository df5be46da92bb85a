"""Loads on an OpenAI-compatible server, timed end to end over HTTP."""

import json
import random
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.ceiling import Ceiling

# Sampled, not greedy: greedy text after a random prompt loops, which flatters speculation.
SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 0.95, "min_p": 0.0}
TOKENS = range(300, 40000)
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def complete(url: str, prompt: list[int] | str, output: int, **fields: object) -> None:
    body = SAMPLING | {"prompt": prompt, "max_tokens": output, "ignore_eos": True, **fields}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with LOCAL.open(request, timeout=900) as reply:
        events = [line[6:] for line in reply if line.startswith(b"data: {")]
    if (json.loads(events[-1]).get("usage") or {}).get("completion_tokens") != output:
        raise RuntimeError(f"{url}: wanted {output} tokens, got {events[-1]!r}")


@dataclass(frozen=True)
class Workload:
    requests: int
    concurrency: int
    prompt: int
    output: int
    shared: int = 0  # leading tokens common to all requests, sent once before the clock starts

    @property
    def counted(self) -> int:
        """Of each request: its output tokens, or its prompt's where the output is one token."""
        return self.prompt if self.output == 1 else self.output

    def tokens_per_second(self, url: str, seed: int) -> float:
        rng = random.Random(seed)
        shared = rng.choices(TOKENS, k=self.shared)
        prompts = [shared + rng.choices(TOKENS, k=self.prompt) for _ in range(self.requests)]
        complete(url, shared + rng.choices(TOKENS, k=8), 2)
        start = time.perf_counter()
        with ThreadPoolExecutor(self.concurrency) as pool:
            list(pool.map(lambda prompt: complete(url, prompt, self.output), prompts))
        return self.requests * self.counted / (time.perf_counter() - start)

    def best_rate(self, ceiling: Ceiling) -> float:
        streams, shared = self.concurrency, self.shared
        seconds = ceiling.seconds(streams * self.prompt, streams, shared + self.prompt / 2, shared)
        for own in range(self.prompt + 1, self.prompt + self.output):
            seconds += ceiling.seconds(streams, streams, shared + own, shared + streams * own)
        return streams * self.counted / seconds


WORKLOADS = {
    "single": Workload(requests=2, concurrency=1, prompt=16, output=128),
    "prefill": Workload(requests=2, concurrency=1, prompt=1024, output=1),
    "batch": Workload(requests=16, concurrency=16, prompt=32, output=128),
    "deep": Workload(requests=1, concurrency=1, prompt=8, output=128, shared=4096),
    "agents": Workload(requests=16, concurrency=8, prompt=32, output=32, shared=1024),
    "mixed": Workload(requests=4, concurrency=4, prompt=2048, output=256),
}
